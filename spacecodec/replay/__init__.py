"""Replay that knows episodes, for any nested space."""

from spacecodec.replay._buffer import ReplayBuffer
from spacecodec.replay._wrapper import RecordTransitions

__all__ = ["RecordTransitions", "ReplayBuffer"]
