"""The spaces and environments that the benchmarks use. Peers import this too, so it does not import spacecodec."""

import random
import time
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


def floats(size):
    return Box(-1, 1, (size,))


def pixels(*shape):
    return Box(0, 255, shape, np.uint8)


def sensors(count):
    return Dict({f"sensor{i:04}": floats(8) for i in range(count)})


def robot():
    arms = [Dict(joints=floats(7), speeds=floats(7), pose=floats(7), grip=Discrete(2)) for _ in range(2)]
    goal = Dict(position=floats(3), stage=Discrete(5))
    return Dict(arms=Tuple(arms), goal=goal, contacts=MultiBinary(8), items=MultiDiscrete([4] * 3))


SPACES = {
    "box": partial(floats, 4),
    "nested": robot,
    "wide": partial(sensors, 100),
    "frames": partial(pixels, 4, 84, 84),
    "cameras": lambda: Dict(front=pixels(224, 224, 3), wrist=pixels(224, 224, 3), state=floats(14)),
}


class Playback(gym.Env):
    """Cycles through four prepared observations, so that nearly all of a step's time is the vector environment's."""

    def __init__(self, space="box", with_infos=False):
        self.observation_space, self.action_space = SPACES[space](), Discrete(2)
        self.observation_space.seed(0)
        self.tape = [self.observation_space.sample() for _ in range(4)]
        self.info = {**{f"score{i}": i / 2 for i in range(12)}, "position": np.zeros(3)} if with_infos else {}
        self.time = 0

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.tape[0], {}

    def step(self, action):
        self.time += 1
        return self.tape[self.time % 4], 1.0, self.time >= 200, False, self.info


class Sleeper(Playback):
    """Sleeps for `usual` seconds in a step, or one time in twenty for `rare` seconds."""

    def __init__(self, usual, rare):
        super().__init__()
        self.usual, self.rare, self.chance = usual, rare, random.Random()

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.chance.seed(seed)
        return super().reset()

    def step(self, action):
        time.sleep(self.rare if self.chance.random() < 1 / 20 else self.usual)
        return self.tape[0], 1.0, False, False, {}


class Waiter(gym.Env):
    """Costs next to nothing to make, as the client of a server does."""

    def __init__(self):
        self.observation_space, self.action_space = floats(16), Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(16, np.float32), {}

    def step(self, action):
        time.sleep(0.02)
        return np.zeros(16, np.float32), 1.0, False, False, {}


class Spinner(Playback):
    """Computes in Python for about a millisecond in a step."""

    def step(self, action):
        sum(i * i for i in range(15_000))
        return super().step(action)


def pong(**options):
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gym.make("ALE/Pong-v5", **options)


def small_pong():
    """As agents mostly see it: grey, 84 pixels a side, and every fourth frame."""
    return gym.wrappers.AtariPreprocessing(pong(frameskip=1))


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


def pursuit():
    from pettingzoo.sisl import pursuit_v6

    return pursuit_v6.parallel_env()


cartpole = partial(gym.make, "CartPole-v1")
pendulum = partial(gym.make, "Pendulum-v1")
batched_cartpole = partial(gym.make_vec, "CartPole-v1", vectorization_mode="vector_entry_point")
BATCHED = {"batched-32768": 32768}
"""So many environments of that, which is one simulator in NumPy."""

WORKLOADS = {
    "cartpole-8": [cartpole] * 8,
    "cartpole-64": [cartpole] * 64,
    "nested-64": [partial(Playback, "nested")] * 64,
    "cameras-16": [partial(Playback, "cameras")] * 16,
    "cheetah-16": [partial(gym.make, "HalfCheetah-v5")] * 16,
    "pong-8": [pong] * 8,
    "minigrid-16": [partial(gym.make, "minigrid:MiniGrid-DoorKey-8x8-v0")] * 16,
}
