"""A list of whole transitions, filled by a plain loop, and the draws that follow from it."""

from copy import deepcopy
from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

import spacecodec
from spacecodec.replay import ReplayBuffer
from tests.helpers import arrange, assert_same, concatenate
from tests.wrappers.plays import assert_close

NUMBER = spaces.Box(0, 2**40, (), np.int64)


@dataclass(eq=False, repr=False)
class Transition:
    id: int
    observation: object
    action: object
    reward: object
    next_observation: object
    terminated: bool
    truncated: bool
    extras: dict
    previous: "Transition | None"
    following: "Transition | None" = None

    def run(self, length):
        """It and those after it, up to the episode's end."""
        steps = [self]
        while len(steps) < length and steps[-1].following and not (steps[-1].terminated or steps[-1].truncated):
            steps.append(steps[-1].following)
        return steps

    def history(self, length):
        return [self, *(self.previous.history(length - 1) if self.previous and length > 1 else [])]


class Oracle:
    def __init__(self, observation_space, action_space, capacity, extras=None):
        self.observation_space, self.action_space, self.capacity = observation_space, action_space, capacity
        self.extras = spaces.Dict(list((extras or {}).items()))
        self.all, self.observation, self.last = [], {}, {}

    @property
    def kept(self):
        return self.all[-self.capacity :]

    def end(self, env_id, terminated=False, truncated=True):
        if (last := self.last.get(env_id)) and not (last.terminated or last.truncated):
            last.terminated, last.truncated = bool(terminated), bool(truncated)

    def start(self, env_id, observation):
        self.end(env_id)
        self.observation[env_id], self.last[env_id] = deepcopy(observation), None

    def add(self, env_id, action, reward, observation, terminated, truncated, extras=None):
        action, reward, observation, extras = deepcopy((action, reward, observation, extras or {}))
        fields = self.observation[env_id], action, reward, observation, bool(terminated), bool(truncated), extras
        self.all.append(Transition(len(self.all), *fields, self.last[env_id]))
        if self.last[env_id]:
            self.last[env_id].following = self.all[-1]
        self.observation[env_id], self.last[env_id] = observation, self.all[-1]

    def drawable(self, stack=None):
        return [each for each in self.kept if each.history(stack or 1)[-1].id >= self.kept[0].id]

    def check(self, batch, n_step=1, gamma=0.99, stack=None):
        """With a `stack`, the oracle must have been given the stacks."""
        assert set(batch.ids.tolist()) <= {each.id for each in self.drawable(stack)}
        runs = [self.all[i].run(n_step) for i in batch.ids]
        firsts, lasts, space = [run[0] for run in runs], [run[-1] for run in runs], self.observation_space
        assert_same(batch.observations, concatenate(space, [each.observation for each in firsts]))
        assert_same(batch.next_observations, concatenate(space, [each.next_observation for each in lasts]))
        assert_same(batch.actions, concatenate(self.action_space, [each.action for each in firsts]))
        assert_same(batch.extras, concatenate(self.extras, [each.extras for each in firsts]))
        assert_same(batch.terminations, np.array([each.terminated for each in lasts]))
        assert_same(batch.truncations, np.array([each.truncated for each in lasts]))
        rewards = [sum(gamma**i * np.float64(each.reward) for i, each in enumerate(run)) for run in runs]
        assert_close(batch.rewards, np.array(rewards), 1e-12)
        discounts = np.array([0.0 if run[-1].terminated else gamma ** len(run) for run in runs])
        assert_close(batch.discounts, discounts.reshape(-1, *[1] * np.ndim(rewards[0])), 1e-15)

    def check_sequences(self, batch, gamma=0.99):
        assert set(batch.ids[:, 0].tolist()) <= {each.id for each in self.kept}
        ids = np.full(batch.ids.shape, -1)
        for row, first in zip(ids, batch.ids[:, 0], strict=True):
            run = self.all[first].run(len(row))
            row[: len(run)] = [each.id for each in run]
        assert_same((batch.ids, batch.mask), (ids.astype(np.int64), ids >= 0))
        reward, flag = spaces.Box(0, 1, np.shape(self.all[0].reward), np.float64), spaces.Box(0, 1, (), bool)
        for field, name, space in [
            ("observations", "observation", self.observation_space),
            ("next_observations", "next_observation", self.observation_space),
            ("actions", "action", self.action_space),
            ("extras", "extras", self.extras),
            ("rewards", "reward", reward),
            ("terminations", "terminated", flag),
            ("truncations", "truncated", flag),
        ]:
            blank = spacecodec.read(space, spacecodec.allocate(space, 1), 0)
            assert_same(getattr(batch, field), arrange(space, [*(getattr(t, name) for t in self.all), blank], ids))
        assert_same(batch.discounts.reshape(ids.shape), gamma * (batch.mask & ~batch.terminations))
        assert ((batch.weights > 0) == batch.mask).all()

    def check_draws(self, replay, random, stack=None):
        assert len(replay) == len(self.kept)
        if self.drawable(stack):
            options = {"n_step": int(random.integers(1, 5)), "gamma": random.choice([0, 0.5, 0.99, 1]), "stack": stack}
            beta = random.choice([None, None, 0.5])
            self.check(replay.sample(12, beta=beta, **options), **options)
            if stack is None:
                self.check_sequences(replay.sample_sequences(3, random.integers(1, 5), gamma=0.5, beta=beta), 0.5)

    def check_all(self, replay, **options):
        """Every transition is drawn, and none is wrong."""
        assert len(replay) == len(self.kept) > 0
        batch = replay.sample(25 * len(replay), **options)
        assert set(batch.ids.tolist()) == {each.id for each in self.drawable(options.get("stack"))}
        self.check(batch, **options)


def fill(replay, oracle, random, calls, reward_shape=()):
    """Fill both by hand, in a random order and at unequal rates. It yields after each call."""
    running, rates = set(), random.uniform(0.05, 1, replay.num_envs)
    described = oracle.observation_space, oracle.action_space, oracle.extras
    for space in described:
        space.seed(int(random.integers(1000)))
    for _ in range(calls):
        ids = random.permutation(np.flatnonzero(random.random(replay.num_envs) < rates)).tolist()
        starts = random.random() < 0.1 or not running.issuperset(ids)
        ids = [i for i in ids if not starts or i not in running or random.random() < 0.3]
        values = [[space.sample() for _ in ids] for space in described]
        observations, actions, extras = (
            arrange(*pair, np.arange(len(ids))) for pair in zip(described, values, strict=True)
        )
        if starts:
            replay.start(observations, ids)
            running.update(ids)
            for pair in zip(ids, values[0], strict=True):
                oracle.start(*pair)
        else:
            rewards, flags = random.normal(size=(len(ids), *reward_shape)), random.random((2, len(ids))) < 0.12
            replay.add(actions, rewards, observations, *flags, ids, extras)
            running.difference_update(np.array(ids)[flags.any(0)].tolist())
            for row in zip(ids, values[1], rewards, values[0], *flags, values[2], strict=True):
                oracle.add(*row)
        yield


def filled(space, capacity=20, num_envs=3, calls=60, seed=0, extras=None, reward_shape=(), **options):
    replay = ReplayBuffer(space, spaces.Discrete(5), capacity, num_envs, extras=extras, seed=seed, **options)
    oracle = Oracle(space, spaces.Discrete(5), capacity, extras)
    list(fill(replay, oracle, np.random.default_rng(seed), calls, reward_shape))
    return replay, oracle


def counting(capacity, steps, length=10**9, **options):
    """One environment, in which the transition with the id `i` observes `i` and is paid 1."""
    replay = ReplayBuffer(NUMBER, spaces.Discrete(2), capacity, **{"seed": 0, **options})
    for step in range(steps):
        if step % length == 0:
            replay.start([step])
        replay.add([0], [1], [step + 1], [(step + 1) % length == 0], [False])
    return replay
