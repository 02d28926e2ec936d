"""Each environment of a vector environment, for a coroutine to await."""

from spacecodec.aio._pool import AwaitableEnv, AwaitableEnvs

__all__ = ["AwaitableEnv", "AwaitableEnvs"]
