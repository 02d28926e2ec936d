"""Vector environments and a replay buffer for Stable-Baselines3. Needs the extra `sb3`."""

from spacecodec._extras import needing

with needing("stable-baselines3", __name__):
    from spacecodec.sb3._adapter import as_vec_env
    from spacecodec.sb3._replay import ReplayBuffer
    from spacecodec.sb3._statistics import VecStatistics
    from spacecodec.sb3._vec_env import SubprocVecEnv

__all__ = ["ReplayBuffer", "SubprocVecEnv", "VecStatistics", "as_vec_env"]
