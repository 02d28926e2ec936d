"""Random calls, with one plain environment for each id as the model."""

import multiprocessing
from copy import deepcopy

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, counters, fail
from tests.helpers import assert_same

N = 4
ALL = list(range(N))
subsets = st.lists(st.sampled_from(ALL), unique=True)
actions = st.lists(st.integers(0, 99), min_size=N, max_size=N).map(np.array)


class Model:
    def __init__(self, env, mode):
        self.env, self.mode, self.is_over = env, mode, False

    def reset(self):
        self.is_over = False
        self.last, info = deepcopy(self.env.reset())
        return info

    def step(self, action):
        if self.is_over and self.mode is AutoresetMode.NEXT_STEP:
            info = self.reset()
            return self.last, 0.0, False, False, info
        self.last, reward, terminated, truncated, info = deepcopy(self.env.step(action))
        self.is_over = terminated or truncated
        if self.is_over and self.mode is AutoresetMode.SAME_STEP:
            info = {"final_info": info, "final_obs": self.last, **self.reset()}
        return self.last, float(reward), terminated, truncated, info


def batch_infos(infos):
    oracle, batch = VectorEnv(), {}
    oracle.num_envs = len(infos)
    for row, info in enumerate(infos):
        batch = oracle._add_info(batch, info, row)
    return batch


class Machine(RuleBasedStateMachine):
    envs = None

    @initialize(
        mode=st.sampled_from(AutoresetMode),
        width=st.sampled_from([5, WIDE]),
        shared_memory=st.booleans(),
        num_workers=st.sampled_from([None, 1, 3]),
        max_concurrency=st.sampled_from([None, None, 2]),
    )
    def start(self, mode, width, **options):
        env_fns = counters(N, [1, 2, 3, 5], width=width)
        self.envs = AsyncVectorEnv(env_fns, context="fork", autoreset_mode=mode, **options)
        self.models = [Model(env_fn(), mode) for env_fn in env_fns]
        self.pending, self.kept, self.may_discard = {}, [], False
        self.reset(ALL)

    def teardown(self):
        if self.envs is not None:
            self.envs.recv()
            self.envs.close()

    def refuses(self, ids, attempt):
        if self.pending.keys() & set(ids):
            with pytest.raises(AlreadyPendingCallError):
                attempt()
            return True
        return False

    def check_steps(self, result, ids):
        expected = [self.pending.pop(env_id) for env_id in ids]
        if ids:
            *columns, infos = zip(*expected, strict=True)
            assert_same(tuple(result[:5]), (*map(np.array, columns), batch_infos(infos)))
            self.kept.append((result[0], result[0].copy()))

    @rule(ids=subsets.filter(bool))
    def reset(self, ids):
        def attempt():
            return self.envs.reset(options={"reset_mask": np.isin(ALL, ids)})

        if (self.may_discard and self.pending.keys() & set(ids)) or self.refuses(ids, attempt):
            return
        observations, infos = attempt()
        assert_same(infos, batch_infos([model.reset() if i in ids else {} for i, model in enumerate(self.models)]))
        for env_id in set(ALL) - self.pending.keys():
            assert_same(observations[env_id], self.models[env_id].last)

    @rule(actions=actions)
    def step(self, actions):
        if not self.refuses(ALL, lambda: self.envs.step(actions)):
            self.pending = {i: model.step(actions[i]) for i, model in enumerate(self.models)}
            self.check_steps(self.envs.step(actions), ALL)

    @rule(ids=subsets, actions=actions)
    def send(self, ids, actions):
        if not self.refuses(ids, lambda: self.envs.send(actions[ids], ids)):
            self.may_discard &= bool(self.pending)
            self.envs.send(actions[ids], ids)
            self.pending.update({i: self.models[i].step(actions[i]) for i in ids})

    @rule(count=st.none() | st.integers(0, N), timeout=st.sampled_from([None, 0]))
    def recv(self, count, timeout):
        if count is not None and count > len(self.pending):
            with pytest.raises(NoAsyncCallError):
                self.envs.recv(count)
            return
        self.may_discard |= timeout == 0
        try:
            steps = self.envs.recv(count, timeout)
        except multiprocessing.TimeoutError:
            steps = self.envs.recv(count)
        ids = steps.env_ids.tolist()
        assert ids == sorted(self.pending) if count is None else len(ids) == count
        self.check_steps(steps, ids)

    @rule(ids=subsets, value=st.integers(0, 9), size=st.sampled_from([0, 100_000]))
    def call(self, ids, value, size):
        if not self.refuses(ids, lambda: self.envs.get_attr("steps", env_ids=ids)):
            notes = [(value + i, bytes(size)) for i in ids]
            self.envs.set_attr("note", notes, env_ids=ids)
            assert self.envs.get_attr("note", env_ids=ids) == tuple(notes)
            assert self.envs.call_each("steps", env_ids=ids) == tuple(self.models[i].env.steps for i in ids)

    @precondition(lambda self: not self.pending)
    @rule(env_id=st.sampled_from(ALL), in_lock_step=st.booleans(), actions=actions)
    def fail_and_reset(self, env_id, in_lock_step, actions):
        self.reset([env_id])
        self.envs.call_each("arm", [("step", fail)], env_ids=[env_id])
        with pytest.raises(KeyError):
            self.envs.step(actions) if in_lock_step else (self.envs.send(actions), self.envs.recv())
        for i in set(ALL) - {env_id}:
            self.models[i].step(actions[i])
        self.reset(ALL)

    @rule(spoil=st.booleans())
    def drop_batches(self, spoil):
        while self.kept:
            batch, _ = self.kept.pop()
            if spoil:
                batch[:] = -1

    @invariant()
    def kept_batches_are_unchanged(self):
        assert all(np.array_equal(batch, original) for batch, original in self.kept)


TestMachine = Machine.TestCase
TestMachine.settings = settings(max_examples=80, stateful_step_count=40)
