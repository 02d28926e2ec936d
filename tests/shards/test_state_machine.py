"""Random calls, with a plain loop over the shards as the model."""

import multiprocessing
import os
import warnings
from copy import deepcopy
from functools import partial
from typing import NamedTuple

import hypothesis
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import iterate
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from spacecodec.vector import ConcatVectorEnv
from tests.envs import Wanderer, nested_space
from tests.helpers import ROUNDS, assert_same, concatenate, game, in_rounds, times
from tests.shards.envs import SIZES, cartpoles, pongs, row_infos, synced
from tests.systems import QUICK, UNFORKED

N, SHARDS = sum(SIZES), [0, 1, 2]
subsets = st.lists(st.sampled_from(SHARDS), unique=True)
seeds = st.integers(0, 99)
actions = st.builds(
    np.array, st.lists(st.integers(0, 1), min_size=N, max_size=N), st.sampled_from([np.int64, np.int32])
)
masks = st.lists(st.booleans(), min_size=N, max_size=N).filter(any).map(np.array)


class Row(NamedTuple):
    observation: object
    reward: float
    terminated: bool
    truncated: bool
    info: dict
    is_first: bool
    is_transition: bool


class Model:
    def __init__(self, shard_fn, ids, mode):
        self.shard, self.ids, self.mode = shard_fn(), np.array(ids), mode
        self.is_over = np.zeros(len(ids), bool)

    def rows(self, observations, rewards, terminations, truncations, infos, *flags):
        observations, infos = iterate(self.shard.observation_space, observations), row_infos(infos, len(self.ids))
        return deepcopy([Row(*row) for row in zip(observations, rewards, terminations, truncations, infos, *flags)])  # noqa: B905

    def reset(self, seed, mask=None):
        options = None if mask is None or mask.all() else {"reset_mask": mask.copy()}
        observations, infos = self.shard.reset(seed=None if seed is None else seed + int(self.ids[0]), options=options)
        self.is_over[slice(None) if mask is None else mask] = False
        zeros = np.zeros(len(self.ids), bool)
        return self.rows(observations, zeros, zeros, zeros, infos, ~zeros, zeros)

    def step(self, actions):
        result = self.shard.step(actions[self.ids])
        is_reset, self.is_over = self.is_over & (self.mode is AutoresetMode.NEXT_STEP), result[2] | result[3]
        return self.rows(*result, is_reset | self.is_over & (self.mode is AutoresetMode.SAME_STEP), ~is_reset)


def without_idle_finals(row):
    """Those of a whole batch mean something only where an episode has ended."""
    return {key: value for key, value in row.info.items() if key != "final_obs" or row.terminated or row.truncated}


def sorted_keys(observation):
    """A batched space may sort them, where a final observation has the single space's order."""
    return dict(sorted(observation.items())) if isinstance(observation, dict) else observation


class Machine(RuleBasedStateMachine):
    envs = None

    def __init__(self, shard_fns, mode, context, takes_masks):
        super().__init__()
        self.shard_fns, self.mode, self.context, self.takes_masks = shard_fns, mode, context, takes_masks

    @initialize(
        shared_memory=st.booleans(),
        num_workers=st.sampled_from([None, 0, 1, 2]),
        max_concurrency=st.sampled_from([None, None, 2]),
        copy=st.booleans(),
    )
    def start(self, **options):
        self.may_restart = options["num_workers"] != 0 and options["copy"]
        self.envs = ConcatVectorEnv(self.shard_fns, context=self.context, max_restarts=99 * self.may_restart, **options)
        self.models = [Model(*pair, self.mode) for pair in zip(self.shard_fns, self.envs.shards, strict=True)]
        self.pending, self.outlasted, self.last = {}, set(), [None] * N
        self.reset(0, np.ones(N, bool))

    def teardown(self):
        if self.envs is not None:
            self.envs.recv()
            self.envs.close()
            for model in self.models:
                model.shard.close()

    def ids(self, shards):
        return [env_id for shard in shards for env_id in self.envs.shards[shard]]

    def refuses(self, shards, attempt):
        if self.pending.keys() & set(shards):
            with pytest.raises(AlreadyPendingCallError):
                attempt()
            return True
        return False

    def may_step(self, shards):
        return self.mode is not AutoresetMode.DISABLED or not any(self.models[i].is_over.any() for i in shards)

    def check(self, result, ids):
        shards = list(dict.fromkeys(np.repeat(SHARDS, SIZES)[ids].tolist()))
        assert list(ids) == self.ids(shards)
        rows = [row for shard in shards for row in self.pending.pop(shard)]
        self.outlasted -= set(shards)
        if rows:
            observations, *outcomes, _, _, _ = zip(*rows, strict=True)
            outcomes = map(np.array, outcomes, (float, bool, bool))
            assert_same(tuple(result[:4]), (concatenate(self.envs.single_observation_space, observations), *outcomes))
            for env_id, row, info in zip(ids, rows, row_infos(result[4], len(ids)), strict=True):
                assert_same(without_idle_finals(row._replace(info=info)), without_idle_finals(row))
                self.last[env_id] = row
        return rows

    def check_steps(self, steps):
        rows = self.check(steps, steps.env_ids)
        assert steps.is_first.tolist() == [row.is_first for row in rows]
        assert steps.is_transition.tolist() == [row.is_transition for row in rows]

    @rule(seed=st.none() | seeds, mask=masks | st.just(np.ones(N, bool)))
    def reset(self, seed, mask):
        attempt = partial(self.envs.reset, seed=seed, options={"reset_mask": mask})
        parts = {shard: mask[model.ids] for shard, model in enumerate(self.models) if mask[model.ids].any()}
        if not self.takes_masks and not all(part.all() for part in parts.values()):
            with pytest.raises(ValueError, match="splits shard .* not known to honour"):
                attempt()
            return
        if not mask.all() and not self.outlasted and self.refuses(parts, attempt):
            return
        if self.pending.keys() & parts.keys() and self.envs.max_concurrency is not None:
            return  # the limit can hold a step back until it is dropped, which the model cannot know
        self.outlasted -= parts.keys()
        (observations, infos), expected = attempt(), [{}] * N
        for shard, part in parts.items():
            for env_id, row in zip(self.envs.shards[shard], self.pending.pop(shard, ()), strict=False):
                self.last[env_id] = row  # the shard has moved on, also in the rows that it does not reset
            for env_id, row in zip(self.envs.shards[shard], self.models[shard].reset(seed, part), strict=True):
                self.last[env_id], expected[env_id] = row if mask[env_id] else self.last[env_id], row.info
        assert_same(observations, concatenate(self.envs.single_observation_space, [row[0] for row in self.last]))
        assert_same(row_infos(infos, N), expected)

    @rule(actions=actions, count=st.integers(1, 8))
    def step(self, actions, count):
        for _ in range(count):
            if self.may_step(SHARDS) and not self.refuses(SHARDS, lambda: self.envs.step(actions)):
                self.pending = {shard: model.step(actions) for shard, model in enumerate(self.models)}
                self.check(self.envs.step(actions), range(N))

    @rule(shards=subsets, actions=actions)
    def send(self, shards, actions):
        attempt = partial(self.envs.send, actions[self.ids(shards)], self.ids(shards))
        if self.may_step(shards) and not self.refuses(shards, attempt):
            attempt()
            self.pending.update({shard: self.models[shard].step(actions) for shard in shards})

    @rule(shards=subsets, seed=st.none() | seeds)
    def send_reset(self, shards, seed):
        attempt = partial(self.envs.send_reset, self.ids(shards), seed=seed)
        if not self.refuses(shards, attempt):
            attempt()
            self.pending.update({shard: self.models[shard].reset(seed) for shard in shards})

    @rule(count=st.none() | st.integers(0, N), timeout=st.sampled_from([None, 0]))
    def recv(self, count, timeout):
        if count is not None and count > len(pending := self.ids(self.pending)):
            with pytest.raises(NoAsyncCallError, match=f"asked for {count} steps, but {len(pending)} are pending"):
                self.envs.recv(count)
            return
        try:
            steps = self.envs.recv(count, timeout)
        except multiprocessing.TimeoutError:
            self.outlasted = set(self.pending)  # while one of them is pending, any reset discards
            steps = self.envs.recv(count)
        if count is None:
            assert steps.env_ids.tolist() == self.ids(sorted(self.pending))
        else:
            without_the_last = len(steps.env_ids) - np.repeat(SIZES, SIZES)[steps.env_ids[-1:]].sum()
            assert without_the_last < count <= len(steps.env_ids) or count == len(steps.env_ids) == 0
        self.check_steps(steps)

    @rule(shards=subsets)
    def recv_chosen(self, shards):
        ids = self.ids([shard for shard in shards if shard in self.pending])
        steps = self.envs.recv(env_ids=ids)
        assert steps.env_ids.tolist() == ids
        self.check_steps(steps)

    @rule()
    def take_the_ready(self):
        self.check_steps(self.envs.recv(timeout=0, env_ids=self.envs.ready_ids))

    @rule(shards=subsets)
    def apply(self, shards):
        attempt = partial(self.envs.apply, getattr, "num_envs", env_ids=self.ids(shards))
        if not self.refuses(shards, attempt):
            assert attempt() == tuple(SIZES[shard] for shard in shards)

    @precondition(lambda self: self.may_restart)
    @rule(shard=st.sampled_from(SHARDS), actions=actions, seed=seeds)
    def kill(self, shard, actions, seed):
        """A replacement's seed is not the model's to know, so all are seeded afresh."""
        self.recv(None, None)
        self.reset(None, np.ones(N, bool))
        pids = self.envs.apply(lambda _: os.getpid())
        process = next(process for process in self.envs.processes if process.pid == pids[shard])
        process.kill()
        process.join()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The worker of shards")
            observations, _, _, truncations, infos = self.envs.step(actions)
        is_lost, is_same_step = np.repeat(pids, SIZES) == pids[shard], self.mode is AutoresetMode.SAME_STEP
        assert self.envs.is_transition.tolist() == (~is_lost).tolist()
        assert truncations[is_lost].all()
        assert (self.envs.is_first[is_lost] == is_same_step).all()
        assert infos.get("final_info", infos)["restarted"].tolist() == is_lost.tolist()
        shown = infos["final_obs"] if is_same_step else list(iterate(self.envs.observation_space, observations))
        for env_id in np.flatnonzero(is_lost):
            assert_same(sorted_keys(shown[env_id]), sorted_keys(self.last[env_id].observation))
        for i, model in enumerate(self.models):
            if pids[i] == pids[shard]:
                model.shard.close()
                model.shard = self.shard_fns[i]()
            else:
                model.step(actions)
        self.reset(seed, np.ones(N, bool))

    @invariant()
    def what_was_sent_and_not_received_is_pending(self):
        assert self.envs.pending_ids.tolist() == self.ids(sorted(self.pending))

    @invariant()
    def the_flags_are_those_of_the_last_rows(self):
        assert self.envs.is_first.tolist() == [row.is_first for row in self.last]
        assert self.envs.is_transition.tolist() == [row.is_transition for row in self.last]


def run(turn, examples, *arguments):
    options = settings(max_examples=max(examples // ROUNDS, 1), stateful_step_count=40)
    run_state_machine_as_test(hypothesis.seed(turn)(lambda: Machine(*arguments)), settings=options)


@in_rounds
def test_numpy_cartpoles_give_the_results_of_a_plain_loop(turn):
    run(turn, times(40), [partial(cartpoles, size) for size in SIZES], AutoresetMode.NEXT_STEP, QUICK, False)


@in_rounds
@pytest.mark.parametrize("mode", AutoresetMode)
def test_shards_of_single_environments_give_the_results_of_a_plain_loop(turn, mode):
    run(turn, times(40), synced([partial(Wanderer, nested_space())] * N, autoreset_mode=mode), mode, QUICK, True)


@in_rounds
@pytest.mark.parametrize("mode", [game(AutoresetMode.NEXT_STEP), game(AutoresetMode.SAME_STEP)])
def test_ales_own_vector_environment_gives_the_results_of_a_plain_loop(turn, mode):
    """The models have threads, which a fork would lack."""
    run(turn, times(20) // 2, [partial(pongs, size, mode) for size in SIZES], mode, UNFORKED, True)
