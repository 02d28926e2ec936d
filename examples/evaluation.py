"""Evaluates a queue of episodes, each with its own seed and task. No environment waits for another's slow reset."""

import time
from collections import deque

import gymnasium as gym
import numpy as np

from spacecodec.vector import AsyncVectorEnv

EPISODES = [(1000 + number, {"goal": 5 + 7 * number % 30}) for number in range(50)]


class Reach(gym.Env):
    """A noisy arm moves to its goal. Like a simulator, it takes far longer to load a scene than to step."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, reset_seconds=0.05, step_seconds=0.001):
        self.reset_seconds, self.step_seconds = reset_seconds, step_seconds

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        time.sleep(self.reset_seconds)
        self.gap = float(options["goal"])
        return [self.gap], {}

    def step(self, action):
        time.sleep(self.step_seconds)
        self.gap -= action[0] + self.np_random.normal(0, 0.2)
        return [self.gap], -abs(self.gap), abs(self.gap) < 0.1, False, {}


def policy(gaps):
    return gaps.clip(-1, 1)


def evaluate(envs, episodes):
    """The return of each episode. `playing` holds the number of the one that each environment has."""
    queue, playing, returns = deque(range(len(episodes))), np.zeros(envs.num_envs, int), np.zeros(len(episodes))

    def start_episodes(idle_ids):
        for env_id in idle_ids[: len(queue)]:
            playing[env_id] = queue.popleft()
            seed, task = episodes[playing[env_id]]
            envs.send_reset([env_id], seed=[seed], options=task)  # in a list, so that the id is not added to it

    start_episodes(range(envs.num_envs))
    while len(envs.pending_ids):
        steps = envs.recv(max(1, len(envs.ready_ids)))
        returns[playing[steps.env_ids]] += steps.rewards
        ended = steps.terminations | steps.truncations
        envs.send(policy(steps.observations[~ended]), steps.env_ids[~ended])
        start_episodes(steps.env_ids[ended])
    return returns


if __name__ == "__main__":
    with AsyncVectorEnv([Reach] * 8) as envs:
        print(f"mean return of {len(EPISODES)} episodes: {evaluate(envs, EPISODES).mean():.2f}")
