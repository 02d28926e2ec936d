"""Observations that show the last few steps."""

from __future__ import annotations

from numbers import Integral
from typing import Any

from gymnasium import Space
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import create_zero_array

from spacecodec._codec.messages import show
from spacecodec.vector.base.layer import Env
from spacecodec.wrappers._frames import FrameStacks, as_stored
from spacecodec.wrappers._relay import Results
from spacecodec.wrappers._wrapper import Wrapper


class FrameStackObservation(Wrapper):
    """Gives each environment's last `stack_size` observations, oldest first, along a new axis after the batch's.

    The results are those of `gymnasium.wrappers.FrameStackObservation` round each environment. `padding_type` says
    what stands before an episode's first observation: "reset" repeats it, "zero" is zeros, or give an observation.
    """

    _stacks: FrameStacks

    def __init__(self, env: Env, stack_size: int, *, padding_type: Any = "reset") -> None:
        super().__init__(env)
        if isinstance(stack_size, bool) or not isinstance(stack_size, Integral):
            raise TypeError(f"`stack_size` must be an integer, got {show(stack_size)}")
        if stack_size < 1:
            raise ValueError(f"`stack_size` must be greater than zero, got {stack_size}")
        space, self.stack_size = self.env.single_observation_space, int(stack_size)
        self.padding_type, self.padding_value = _padding(space, padding_type)
        stacked = self.single_observation_space = self._relay.given_space = batch_space(space, self.stack_size)
        has_finals = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._stacks = FrameStacks(space, stacked, self.num_envs, self.stack_size, self.padding_value, has_finals)

    def _update(self, results: Results) -> None:
        self._stacks.update(results)


def _padding(space: Space[Any], given: Any) -> tuple[str, Any]:
    if isinstance(given, str) and given in ("reset", "zero"):
        return given, create_zero_array(space) if given == "zero" else None
    message = f"`padding_type` must be 'reset', 'zero' or an observation in {show(space)}, got {show(given)}"
    try:
        value = as_stored(space, given)
    except ValueError as error:
        raise ValueError(message) from error
    if value not in space:
        raise ValueError(message)
    return "_custom", value
