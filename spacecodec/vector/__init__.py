"""A drop-in replacement for Gymnasium's AsyncVectorEnv."""

import sys
from typing import TYPE_CHECKING

from spacecodec.vector._async_env import AsyncVectorEnv
from spacecodec.vector._front_end import Steps
from spacecodec.vector._make import make_vec

__all__ = ["AsyncVectorEnv", "FlattenObservation", "Steps", "make_vec"]

if TYPE_CHECKING:
    from spacecodec.wrappers import FlattenObservation
else:

    def __getattr__(name: str) -> type:
        """The wrappers import this package, and are not loaded until one is asked for."""
        if name != "FlattenObservation":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from spacecodec.wrappers import FlattenObservation

        return FlattenObservation


sys.modules[f"{__name__}._wrappers"] = sys.modules[__name__]  # where the pickles of version 0.1.0 look for that class
