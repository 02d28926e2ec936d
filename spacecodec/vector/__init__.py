"""A drop-in replacement for Gymnasium's AsyncVectorEnv, and the same over whole vector environments."""

from spacecodec.vector._async_env import AsyncVectorEnv
from spacecodec.vector._concat import ConcatVectorEnv
from spacecodec.vector._make import make_vec
from spacecodec.vector.base.steps import Steps

__all__ = ["AsyncVectorEnv", "ConcatVectorEnv", "Steps", "make_vec"]
