"""A drop-in replacement for Gymnasium's AsyncVectorEnv."""

from spacecodec.vector._async_env import AsyncVectorEnv
from spacecodec.vector._front_end import Steps
from spacecodec.vector._make import make_vec
from spacecodec.vector._wrappers import FlattenObservation

__all__ = ["AsyncVectorEnv", "FlattenObservation", "Steps", "make_vec"]
