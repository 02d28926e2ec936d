"""Small, real environments and spaces that the tests share."""

import threading
import time
from copy import deepcopy
from dataclasses import dataclass
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces

WIDE = 20_000
"""A width at which batches are lent, or with `copy=False` written in place."""


class Counter(gymnasium.Env):
    """Observes its label, episode, step and last action, then the step again. It reuses its array and its info."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}
    render_mode = "rgb_array"

    def __init__(self, label=0, length=1_000_000, width=5, traps=None):
        self.observation_space = spaces.Box(0, 2**40, (width,), np.int64)
        self.action_space = spaces.Discrete(100)
        self.label, self.length, self.traps = label, length, dict(traps or {})
        self.episode = self.steps = 0
        self.last_seed = self.last_options = self.note = None
        self._observation, self._info = np.zeros(width, np.int64), {}
        self._spring("init")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._spring("reset")
        self.last_seed, self.last_options = seed, options
        self.episode, self.steps = self.episode + 1, 0
        return self._observe(0, episode_number=self.episode)

    def step(self, action):
        self._spring("step")
        self.steps += 1
        observation, info = self._observe(action, steps=self.steps)
        is_over = self.steps >= self.length
        return observation, action / 2, is_over and self.episode % 2 == 1, is_over and self.episode % 2 == 0, info

    def render(self):
        return np.full((4, 4, 3), self.label, np.uint8)

    def close(self):
        self._spring("close")

    def arm(self, method, trap):
        """Run `trap` at the start of the next call of `method`."""
        self.traps[method] = trap

    def run(self, function):
        return function()

    def echo(self, *args, **kwargs):
        return self.label, args, kwargs

    def _spring(self, method):
        self.traps.pop(method, lambda: None)()

    def _observe(self, action, **info):
        self._observation[:4] = self.label, self.episode, self.steps, action
        self._observation[4:] = self.steps
        self._info.clear()
        self._info.update(info)
        return self._observation, self._info


class Objectives(Counter):
    """Its reward is a vector, in an array that it reuses."""

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.reward = getattr(self, "reward", np.zeros(2, np.float32))
        self.reward[:] = reward, self.label
        return observation, self.reward, *rest


def counters(count, lengths=None, **options):
    return [partial(Counter, i, *([lengths[i]] if lengths else []), **options) for i in range(count)]


class Sampler(gymnasium.Env):
    """Observes samples of a space, and keeps the action that it was given."""

    def __init__(self, observation_space, action_space=None):
        self.observation_space = deepcopy(observation_space)
        self.action_space = spaces.Discrete(2) if action_space is None else deepcopy(action_space)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(action)
        return self.observation_space.sample(), 1.0, len(self.actions) % 4 == 0, False, {}


class Wanderer(Sampler):
    """Its rewards and the ends of its episodes are random too. Its info has the action, in a tuple of one."""

    def step(self, action):
        reward, (terminated, truncated) = self.np_random.normal(1, 3), self.np_random.random(2) < 0.15
        return self.observation_space.sample(), reward, terminated, truncated, {"action": (deepcopy(action),)}


class Scripted(gymnasium.Env):
    """Returns what it is told to from `step`. A function among those is called first."""

    def __init__(self, observation_space=None, **results):
        self.observation_space = spaces.Box(-9, 9, (2,)) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(2)
        self.first = self.observation_space.sample()
        self.results = {"obs": self.first, "reward": 0, "terminated": False, "truncated": False, "info": {}, **results}

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        return tuple(result() if callable(result) else result for result in self.results.values())


@dataclass(frozen=True)
class Point:
    x: float
    y: float


class PointSpace(gymnasium.Space):
    """A custom space that does not even define `==`."""

    def sample(self, mask=None, probability=None):
        return Point(*self.np_random.random(2).tolist())

    def contains(self, x):
        return isinstance(x, Point)


POINT_MAPPING = {
    "as_space": lambda space: spaces.Box(0, 1, (2,), np.float64),
    "encode": lambda point: (point.x, point.y),
    "decode": lambda array: Point(*array.tolist()),
}


def nested_space():
    arm = {"pose": spaces.Box(-1, 1, (7,)), "grip": spaces.Discrete(2)}
    return spaces.Dict(
        arms=spaces.Tuple([spaces.Dict(deepcopy(arm)), spaces.Dict(deepcopy(arm))]),
        items=spaces.MultiDiscrete([4, 3]),
        contacts=spaces.MultiBinary(3),
    )


def ragged_space():
    return spaces.Dict(
        text=spaces.Text(6),
        box=spaces.Box(0, 1, (2,)),
        sequence=spaces.Sequence(spaces.Discrete(4)),
        stack=spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
        choice=spaces.OneOf([spaces.Discrete(3), spaces.Text(3)]),
        graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
        custom=PointSpace(),
    )


class Gate:
    """A trap that holds an environment until the test lets it go."""

    def __init__(self, directory, name="gate"):
        self._reached, self._opened = directory / f"{name}.reached", directory / f"{name}.opened"

    def __call__(self):
        self._reached.touch()
        while not self._opened.exists():
            time.sleep(0.002)

    def is_reached(self):
        return self._reached.exists()

    def open(self):
        self._opened.touch()


def save(path, seconds=0):
    time.sleep(seconds)
    path.touch()


def save_in_background(path, seconds):
    threading.Thread(target=save, args=(path, seconds)).start()


def fail():
    raise KeyError("the simulator broke")


def hang():
    time.sleep(1000)
