"""The five wrappers of a usual PPO script, in each of the three places where a user can have them."""

import gymnasium as gym
import numpy as np

from spacecodec import wrappers


def ours(envs):
    envs = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(envs))
    return wrappers.ClipReward(wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, clip=10)), -10, 10)


def gymnasiums(envs):
    return _with_clipping_apart(gym.wrappers.vector, envs)


def inside(env_fn):
    return _with_clipping_apart(gym.wrappers, env_fn())


def _with_clipping_apart(module, env):
    env = module.NormalizeObservation(module.ClipAction(module.RecordEpisodeStatistics(env)))
    env = module.TransformObservation(env, lambda observation: np.clip(observation, -10, 10), None)
    return module.ClipReward(module.NormalizeReward(env), -10, 10)
