"""The wrapper that fills a replay buffer."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from spacecodec._codec.messages import show
from spacecodec._codec.stored import check_alike, describe
from spacecodec.replay._buffer import ReplayBuffer
from spacecodec.replay._recorder import Recorder
from spacecodec.vector.base.layer import Env
from spacecodec.wrappers import Wrapper


class RecordTransitions(Wrapper):
    """Adds every transition that passes it to `replay`, in any autoreset mode and through `step` or `send` and `recv`.

    It stores observations and rewards as they come from beneath it, and actions as they come from above.
    """

    def __init__(self, envs: Env, replay: ReplayBuffer) -> None:
        super().__init__(envs)
        if not isinstance(replay, ReplayBuffer):
            raise TypeError(f"`replay` must be a spacecodec.replay.ReplayBuffer, got {show(replay)}")
        if self._relay.agents is not None:
            raise TypeError("A buffer has one reward for each row. Put spacecodec.pettingzoo.AgentsAsEnvs beneath.")
        if replay.num_envs != self.num_envs:
            raise ValueError(f"The buffer has num_envs={replay.num_envs}, and there are {self.num_envs} environments.")
        own = describe({"observations": self.single_observation_space, "actions": self.single_action_space})
        check_alike(own, describe({"observations": replay.observation_space, "actions": replay.action_space}), "`envs`")
        self.replay = replay
        self._recorder = Recorder(replay._ring, replay.observation_space, getattr(self.unwrapped, "_own_flags", None))
        self._relay.listener = self._recorder

    def record(self, /, **extras: Any) -> None:
        """Give what goes with the next actions: a batch for each of the buffer's `extras`, with the actions' rows."""
        self._recorder.record(extras)

    def _update(self, results: Any) -> None:
        if self._relay.listener is not None:
            self._recorder.update(results)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """For an evaluation, whose episodes take the place of those that were being recorded."""
        self._recorder.before_resets(self._relay.everyone)
        self._relay.listener = None
        try:
            yield
        finally:
            self._relay.listener = self._recorder
