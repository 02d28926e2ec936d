"""Observations that show the last few steps."""

from __future__ import annotations

import operator
from numbers import Integral
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.utils import create_zero_array

from spacecodec._codec.compile import leaves, snapshot
from spacecodec._codec.flatten import Keys
from spacecodec._codec.messages import Path, located, show
from spacecodec.vector.base.layer import Env
from spacecodec.wrappers._checks import named
from spacecodec.wrappers._frames import FrameStacks, as_stored
from spacecodec.wrappers._relay import Results
from spacecodec.wrappers._wrapper import Wrapper


class FrameStackObservation(Wrapper):
    """Gives each environment's last `stack_size` observations, oldest first, along a new axis after the batch's.

    The results are those of `gymnasium.wrappers.FrameStackObservation` round each environment. `padding_type` says
    what stands before an episode's first observation: "reset" repeats it, "zero" is zeros, or give an observation.

    `keys` names the top-level keys or the paths to stack, and leaves the rest alone. With an `axis` of a leaf's own,
    such as an image's channels, the frames are joined along that and no axis is added.
    """

    _stacks: FrameStacks

    def __init__(
        self, env: Env, stack_size: int, keys: Keys = None, axis: int | None = None, *, padding_type: Any = "reset"
    ) -> None:
        super().__init__(env)
        if isinstance(stack_size, bool) or not isinstance(stack_size, Integral):
            raise TypeError(f"`stack_size` must be an integer, got {show(stack_size)}")
        if stack_size < 1:
            raise ValueError(f"`stack_size` must be greater than zero, got {stack_size}")
        space, self.stack_size = self.env.single_observation_space, int(stack_size)
        self.padding_type, self.padding_value = _padding(space, padding_type)
        parts = {(*path, *leaf.path): leaf.space for path, part in named(space, keys) for leaf in leaves(part)}
        axes = {path: None if axis is None else _axis(path, part, axis) for path, part in parts.items()}
        if keys is None and axis is None:
            stacked = batch_space(space, self.stack_size)  # which may sort the keys, as in Gymnasium
        else:
            stacked = snapshot(
                space, leaves={path: _joined(parts[path], self.stack_size, axes[path]) for path in parts}
            )
        self.single_observation_space = self._relay.given_space = stacked
        has_finals = self.autoreset_mode is AutoresetMode.SAME_STEP
        self._stacks = FrameStacks(space, stacked, self.num_envs, self.stack_size, self.padding_value, has_finals, axes)

    def _update(self, results: Results) -> None:
        self._stacks.update(results)


def _axis(path: Path, space: Any, axis: int) -> int:
    if not -len(space.shape or ()) <= operator.index(axis) < len(space.shape or ()):
        raise ValueError(located(path, f"{show(space)} has no axis {axis}. Name the leaves to stack in `keys`."))
    return int(axis) % len(space.shape)


def _joined(space: Any, size: int, axis: int | None) -> Space[Any]:
    if axis is None:
        return batch_space(space, size)
    box: Any = batch_space(space, 1)  # which is a Box for any space of arrays
    low, high = (np.concatenate([bound[0]] * size, axis) for bound in (box.low, box.high))
    return Box(low, high, dtype=box.dtype)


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
