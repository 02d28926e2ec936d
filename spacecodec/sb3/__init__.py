"""A faster `SubprocVecEnv` for Stable-Baselines3. Needs the extra `sb3`."""

try:
    from spacecodec.sb3._vec_env import SubprocVecEnv
except ModuleNotFoundError as _missing:
    raise ModuleNotFoundError(f"{_missing}. spacecodec.sb3 needs `pip install stable-baselines3`.") from _missing

__all__ = ["SubprocVecEnv"]
