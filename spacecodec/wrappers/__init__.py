"""Wrappers for any vector environment. They work on whole batches, and pass on `send`, `recv` and the other calls."""

from spacecodec.wrappers._actions import ClipAction, RescaleAction
from spacecodec.wrappers._episode_statistics import RecordEpisodeStatistics
from spacecodec.wrappers._frame_stack import FrameStackObservation
from spacecodec.wrappers._normalize import NormalizeObservation
from spacecodec.wrappers._rewards import ClipReward, NormalizeReward
from spacecodec.wrappers._transform import FlattenObservation, TransformAction, TransformObservation, TransformReward
from spacecodec.wrappers._video import RecordVideo
from spacecodec.wrappers._wrapper import Wrapper

__all__ = [
    "ClipAction",
    "ClipReward",
    "FlattenObservation",
    "FrameStackObservation",
    "NormalizeObservation",
    "NormalizeReward",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "RescaleAction",
    "TransformAction",
    "TransformObservation",
    "TransformReward",
    "Wrapper",
]
