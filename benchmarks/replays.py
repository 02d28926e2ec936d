"""Replay buffers, ours and the peers', behind one interface. Each is fed the same step over and over.

An episode lasts 192 steps. Where a learner draws stacks of frames, a peer stores whole stacks unless it can share them.
"""

import itertools
import operator
from functools import reduce

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

import spacecodec
from benchmarks import workloads
from spacecodec.replay import ReplayBuffer

DRAWS, LENGTH, ACTIONS = 256, 192, spaces.Discrete(4)
PRIORITIES = np.random.default_rng(0).random(DRAWS, np.float32) + np.float32(0.01)
SPACES = {**workloads.SPACES, "atari": lambda: workloads.pixels(84, 84)}


class Contender:
    def __init__(self, space, capacity, num_envs=16, stack=None):
        self.space, self.capacity, self.num_envs, self.stack = space, capacity, num_envs, stack
        self.actions, self.rewards, self.never = (
            np.ones(num_envs, np.int64),
            np.ones(num_envs),
            np.zeros(num_envs, bool),
        )
        ends = [(step + np.arange(num_envs) * LENGTH // num_envs) % LENGTH == LENGTH - 1 for step in range(LENGTH)]
        self.ends = itertools.cycle([(flags, np.flatnonzero(flags)) for flags in ends])
        shown = batch_space(space, stack) if stack else space
        self.leaves = {"/".join(map(str, ("obs", *leaf.path))): leaf for leaf in spacecodec.leaves(shown)}
        batch = batch_space(shown, num_envs).sample()
        self.flat = {name: reduce(operator.getitem, leaf.path, batch) for name, leaf in self.leaves.items()}

    def fill(self):
        for _ in range(self.capacity // self.num_envs):
            self.add()
        return self


class Ours(Contender):
    def build(self, ranked=False):
        self.replay = ReplayBuffer(self.space, ACTIONS, self.capacity, self.num_envs, seed=0)
        self.batch = batch_space(self.space, self.num_envs).sample()
        counts = range(self.num_envs // LENGTH + 2)
        self.firsts = [spacecodec.take(self.space, self.batch, slice(count)) for count in counts]
        self.replay.start(self.batch)
        if ranked:
            self.replay.set_priorities([], [])
        return self

    def add(self):
        terminations, ended = next(self.ends)
        self.replay.add(self.actions, self.rewards, self.batch, terminations, self.never)
        if len(ended):
            self.replay.start(self.firsts[len(ended)], ended)

    def draw(self):
        return self.replay.sample(DRAWS, stack=self.stack)

    def draw_by_priority(self):
        batch = self.replay.sample(DRAWS, stack=self.stack, beta=0.4)
        self.replay.set_priorities(batch.ids, PRIORITIES)
        return batch


class Arrays(Contender):
    """One plain array for each leaf, which holds each observation once and knows nothing of episodes."""

    def build(self):
        self.steps = itertools.cycle(range(steps := self.capacity // self.num_envs))
        self.parts = [*self.flat.values(), self.actions, self.rewards, self.never, self.never]
        self.arrays = [np.empty((steps, *part.shape), part.dtype) for part in self.parts]
        return self

    def add(self):
        step = next(self.steps)
        for array, part in zip(self.arrays, self.parts):  # noqa: B905 (`strict` would slow the baseline)
            array[step] = part


class StableBaselines3(Contender):
    def build(self):
        from stable_baselines3.common import buffers

        space = spaces.Dict({name: leaf.space for name, leaf in self.leaves.items()})
        space, self.batch = (space, self.flat) if len(space) > 1 else (space["obs"], self.flat["obs"])
        cls = self.buffer_class() or (buffers.DictReplayBuffer if len(self.flat) > 1 else buffers.ReplayBuffer)
        self.replay, self.infos = cls(self.capacity, space, ACTIONS, "cpu", self.num_envs), [{}] * self.num_envs
        return self

    def buffer_class(self):
        return None

    def add(self):
        self.replay.add(self.batch, self.batch, self.actions, self.rewards, next(self.ends)[0], self.infos)

    def draw(self):
        return self.replay.sample(DRAWS)


class OursForStableBaselines3(StableBaselines3):
    def buffer_class(self):
        from spacecodec.sb3 import ReplayBuffer

        return ReplayBuffer


class Cpprb(Contender):
    def build(self, ranked=False):
        import cpprb

        fields = {name: {"shape": leaf.shape or 1, "dtype": leaf.dtype} for name, leaf in self.leaves.items()}
        fields |= {f"next_{name}": field for name, field in fields.items()}
        fields |= {"act": {"dtype": np.int64}, "rew": {}, "done": {"dtype": np.bool_}}
        self.replay = (cpprb.PrioritizedReplayBuffer if ranked else cpprb.ReplayBuffer)(self.capacity, fields)
        self.step = {**self.flat, **{f"next_{name}": part for name, part in self.flat.items()}}
        return self

    def add(self):
        self.replay.add(**self.step, act=self.actions, rew=self.rewards, done=next(self.ends)[0])

    def draw(self):
        return self.replay.sample(DRAWS)

    def draw_by_priority(self):
        self.replay.update_priorities(self.replay.sample(DRAWS, beta=0.4)["indexes"], PRIORITIES)


class CpprbSharing(Cpprb):
    """With `next_of` and `stack_compress`, which need the steps of one episode in a row, and so one environment."""

    def build(self):
        import cpprb

        self.step = {name: np.moveaxis(part[0], 0, -1) if self.stack else part[0] for name, part in self.flat.items()}
        fields = {name: {"shape": part.shape or 1, "dtype": part.dtype} for name, part in self.step.items()}
        sharing = {"next_of": list(fields), "stack_compress": list(fields) if self.stack else None}
        fields |= {"act": {"dtype": np.int64}, "rew": {}, "done": {"dtype": np.bool_}}
        self.replay, self.times = cpprb.ReplayBuffer(self.capacity, fields, **sharing), itertools.count(1)
        self.step |= {f"next_{name}": part for name, part in self.step.items()}
        return self

    def add(self):
        for time in itertools.islice(self.times, self.num_envs):
            self.replay.add(**self.step, act=1, rew=1.0, done=time % LENGTH == 0)
            if time % LENGTH == 0:
                self.replay.on_episode_end()


class TorchRL(Contender):
    """It is given a TensorDict that is ready."""

    def build(self, ranked=False):
        from tensordict import TensorDict
        from torchrl import data

        sampler = data.PrioritizedSampler(self.capacity, 0.6, 0.4) if ranked else None
        self.replay = data.ReplayBuffer(storage=data.LazyTensorStorage(self.capacity), sampler=sampler)
        after = {**self.flat, "reward": np.float32(self.rewards), "terminated": self.never, "truncated": self.never}
        self.step = TensorDict({**self.flat, "action": self.actions, "next": after}, [self.num_envs])
        return self

    def add(self):
        self.replay.extend(self.step)

    def draw(self):
        return self.replay.sample(DRAWS)

    def draw_by_priority(self):
        self.replay.update_priority(self.replay.sample(DRAWS, return_info=True)[1]["index"], PRIORITIES)
