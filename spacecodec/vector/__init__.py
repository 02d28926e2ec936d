"""A drop-in replacement for Gymnasium's AsyncVectorEnv."""

from spacecodec.vector._async_env import AsyncVectorEnv
from spacecodec.vector._make import make_vec
from spacecodec.vector.base.steps import Steps

__all__ = ["AsyncVectorEnv", "Steps", "make_vec"]
