"""Evaluates a policy on 50 seeded episodes. No environment waits for another's slow reset."""

import time

import gymnasium as gym
import numpy as np

from spacecodec.evaluation import evaluate
from spacecodec.vector import AsyncVectorEnv


class Reach(gym.Env):
    """A noisy arm moves to its goal. Like a simulator, it takes far longer to load a scene than to step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, reset_seconds=0.1, step_seconds=0.001):
        self.reset_seconds, self.step_seconds = reset_seconds, step_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.reset_seconds)
        self.gap = self.np_random.uniform(5, 35)
        return [self.gap], {}

    def step(self, action):
        time.sleep(self.step_seconds)
        self.gap -= action[0] + self.np_random.normal(0, 0.2)
        return [self.gap], -abs(self.gap), abs(self.gap) < 0.1, False, {}


def policy(gaps):
    return gaps.clip(-1, 1)


if __name__ == "__main__":
    with AsyncVectorEnv([Reach] * 8, autoreset_mode="Disabled") as envs:
        played = evaluate(envs, policy, 50, seed=1000)
    print(f"mean return {played.returns.mean():.2f}, in {played.lengths.mean():.1f} steps")
