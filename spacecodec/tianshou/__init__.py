"""A faster `SubprocVectorEnv` for Tianshou. Needs the extra `tianshou`."""

from spacecodec._extras import needing

with needing("tianshou", __name__):
    from spacecodec.tianshou._vector_env import SubprocVectorEnv

__all__ = ["SubprocVectorEnv"]
