"""Steps the same environments under Gymnasium and under spacecodec, and prints the rates."""

import timeit
from collections.abc import Callable
from contextlib import closing
from functools import partial

import gymnasium as gym
from gymnasium import spaces

from spacecodec.vector import AsyncVectorEnv


class Robot(gym.Env):
    """Has a nested observation, and costs next to nothing to step."""

    def __init__(self):
        arm = spaces.Dict(joints=spaces.Box(-1, 1, (7,)), speeds=spaces.Box(-1, 1, (7,)), grip=spaces.Discrete(2))
        self.observation_space = spaces.Dict(arms=spaces.Tuple([arm, arm]), contacts=spaces.MultiBinary(8))
        self.action_space = spaces.Discrete(2)
        self.observation = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        return self.observation, 0.0, False, False, {}


CONTENDERS: dict[str, Callable] = {
    "Gymnasium's AsyncVectorEnv": gym.vector.AsyncVectorEnv,
    "spacecodec": AsyncVectorEnv,
    'spacecodec, num_workers="auto"': partial(AsyncVectorEnv, num_workers="auto"),
}


def steps_per_second(envs):
    envs.reset(seed=0)
    actions = envs.action_space.sample()
    steps, seconds = timeit.Timer(lambda: envs.step(actions)).autorange()
    return envs.num_envs * steps / seconds


if __name__ == "__main__":
    for title, env_fn in [("CartPole", partial(gym.make, "CartPole-v1")), ("a nested space", Robot)]:
        print(f"8 environments of {title}")
        rates = []
        for name, vectorize in CONTENDERS.items():
            with closing(vectorize([env_fn] * 8)) as envs:
                rates.append(steps_per_second(envs))
            print(f"  {name:<32}{rates[-1]:>10,.0f} steps/s{rates[-1] / rates[0]:>7.1f}x")
