"""Gives each environment its own task, and collects exactly one episode from each."""

import gymnasium as gym
import numpy as np

from spacecodec.vector import AsyncVectorEnv


class Walk(gym.Env):
    """The task is the position to walk to."""

    observation_space = gym.spaces.Box(-100, 100, (1,))
    action_space = gym.spaces.Discrete(2)

    def set_task(self, goal):
        self.goal = goal

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return [self.goal], {}

    def step(self, action):
        self.position += 1 if action else -1
        return [self.goal - self.position], -1.0, self.position == self.goal, False, {}


def sample_episodes(envs, tasks, policy):
    envs.call_each("set_task", [(task,) for task in tasks])
    observations, _ = envs.reset()
    episodes: list[list] = [[] for _ in tasks]
    live = np.arange(envs.num_envs)
    while len(live):
        actions = policy(observations)
        envs.send(actions, live)
        steps = envs.recv()
        for env_id, *transition in zip(live, observations, actions, steps.rewards, strict=True):
            episodes[env_id].append(transition)
        going_on = ~(steps.terminations | steps.truncations)
        live, observations = live[going_on], steps.observations[going_on]
    return episodes


if __name__ == "__main__":
    goals = [3, -5, 1, 8]
    with AsyncVectorEnv([Walk] * 4, autoreset_mode="Disabled") as envs:
        lengths = [len(episode) for episode in sample_episodes(envs, goals, lambda gaps: (gaps[:, 0] > 0).astype(int))]
    assert lengths == [abs(goal) for goal in goals]
    print("episode lengths", lengths)
