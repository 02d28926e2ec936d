"""Random calls, with one plain environment for each id as the model."""

import multiprocessing
import os
import warnings
from copy import deepcopy

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, counters, fail, kill_self
from tests.helpers import assert_same

pytestmark = pytest.mark.timeout(300)

N = 4
ALL = list(range(N))
subsets = st.lists(st.sampled_from(ALL), unique=True)
actions = st.builds(
    np.array, st.lists(st.integers(0, 99), min_size=N, max_size=N), st.sampled_from([np.int64, np.uint8, object])
)


class Model:
    def __init__(self, env_fn, mode):
        self.env_fn, self.env, self.mode = env_fn, env_fn(), mode
        self.is_over = self.is_lost = False
        self.received = None

    def replace(self):
        self.env, self.is_lost = self.env_fn(), True

    def reset(self):
        self.is_over = self.is_lost = False
        return deepcopy(self.env.reset())

    def step(self, action):
        if self.is_lost:
            self.is_lost = False
            return self.conclude(self.received, 0.0, False, True, {"restarted": True})
        if self.is_over and self.mode is AutoresetMode.NEXT_STEP:
            observation, info = self.reset()
            return observation, 0.0, False, False, info
        if self.env.episode == 0:
            self.reset()
        return self.conclude(*deepcopy(self.env.step(action)))

    def conclude(self, observation, reward, terminated, truncated, info):
        self.is_over = terminated or truncated
        if self.is_over and self.mode is AutoresetMode.SAME_STEP:
            final = {"final_info": info, "final_obs": observation}
            observation, info = self.reset()
            info = {**final, **info}
        return observation, float(reward), terminated, truncated, info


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
        copy=st.booleans(),
        max_restarts=st.sampled_from([0, 99]),
    )
    def start(self, mode, width, **options):
        env_fns = counters(N, [1, 2, 3, 5], width=width)
        self.envs = AsyncVectorEnv(env_fns, context="fork", autoreset_mode=mode, **options)
        self.models = [Model(env_fn, mode) for env_fn in env_fns]
        self.may_restart = options["max_restarts"] > 0
        self.batches_last = options["copy"] or self.may_restart
        self.pending, self.kept = {}, []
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
            for env_id, observation in zip(ids, columns[0], strict=True):
                self.models[env_id].received = observation
            if self.batches_last:
                self.kept.append((result[0], result[0].copy()))

    @rule(ids=subsets.filter(bool) | st.just(ALL))
    def reset(self, ids):
        def attempt():
            return self.envs.reset(options={"reset_mask": np.isin(ALL, ids)})

        if len(ids) == N:
            if self.pending:
                return  # see `discard`
        elif self.refuses(ids, attempt):
            return
        observations, infos = attempt()
        expected = [{}] * N
        for env_id in ids:
            self.models[env_id].received, expected[env_id] = self.models[env_id].reset()
        assert_same((observations, infos), (np.array([model.received for model in self.models]), batch_infos(expected)))

    @precondition(lambda self: self.pending and self.envs.max_concurrency is None)
    @rule()
    def discard(self):
        """A limit on concurrency can hold a step back until it is dropped, which the model cannot know."""
        self.pending = {}
        self.reset(ALL)

    @rule(actions=actions)
    def step(self, actions):
        if not self.refuses(ALL, lambda: self.envs.step(actions)):
            self.pending = {i: model.step(actions[i]) for i, model in enumerate(self.models)}
            self.check_steps(self.envs.step(actions), ALL)

    @precondition(lambda self: not self.pending)
    @rule(actions=actions)
    def step_until_the_infos_are_in_columns(self, actions):
        for _ in range(8):
            self.step(actions)

    @rule(ids=subsets, actions=actions)
    def send(self, ids, actions):
        if not self.refuses(ids, lambda: self.envs.send(actions[ids], ids)):
            self.envs.send(actions[ids], ids)
            self.pending.update({i: self.models[i].step(actions[i]) for i in ids})

    @rule(count=st.none() | st.integers(0, N), timeout=st.sampled_from([None, 0]))
    def recv(self, count, timeout):
        if count is not None and count > len(self.pending):
            with pytest.raises(NoAsyncCallError):
                self.envs.recv(count)
            return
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
            self.envs.step(actions) if in_lock_step else self.envs.send(actions) or self.envs.recv()
        for i in set(ALL) - {env_id}:
            self.models[i].step(actions[i])
        self.reset(ALL)

    @precondition(lambda self: self.may_restart and not self.pending)
    @rule(env_id=st.sampled_from(ALL), in_a_step=st.booleans(), actions=actions)
    def kill(self, env_id, in_a_step, actions):
        self.reset([env_id])
        pids = self.envs.call("run", os.getpid)
        for model, pid in zip(self.models, pids, strict=True):
            if pid == pids[env_id]:
                model.replace()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The worker of")
            if in_a_step:
                self.envs.call_each("arm", [("step", kill_self)], env_ids=[env_id])
                self.step(actions)
            else:
                process = next(process for process in self.envs.processes if process.pid == pids[env_id])
                process.kill()
                process.join()
                self.call([env_id], 0, 0)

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
TestMachine.settings = settings(max_examples=50, stateful_step_count=40)
