"""Random calls, with one plain environment for each id as the model."""

import multiprocessing
import os
import warnings
from copy import deepcopy
from unittest.mock import ANY

import hypothesis
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv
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

from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, counters, fail
from tests.helpers import ROUNDS, assert_same, in_rounds, times
from tests.systems import QUICK, kill_self

N = 4
ALL = list(range(N))
subsets = st.lists(st.sampled_from(ALL), unique=True)
actions = st.builds(
    np.array, st.lists(st.integers(0, 99), min_size=N, max_size=N), st.sampled_from([np.int64, np.uint8, object])
)


class Model:
    def __init__(self, env_fn, mode):
        self.env_fn, self.env, self.mode = env_fn, env_fn(), mode
        self.is_over = self.is_lost = self.has_stepped = self.is_owed_a_seed = False
        self.received = None

    def replace(self):
        self.env, self.is_lost, self.is_owed_a_seed = self.env_fn(), True, True
        self.has_stepped = self.has_stepped or None  # a step that was lost may have been timed

    def reset(self, **keywords):
        result = deepcopy(self.env.reset(**keywords))
        if self.is_owed_a_seed and self.env.last_seed is None:
            self.env.last_seed = ANY  # a replacement's is derived, if there was one before
        self.is_over = self.is_lost = self.is_owed_a_seed = False
        return result

    def reset_as_step(self, **keywords):
        observation, info = self.reset(**keywords)
        return observation, 0.0, False, False, info

    def step(self, action):
        if self.is_lost:
            self.is_lost = False
            return self.conclude(self.received, 0.0, False, True, {"restarted": True})
        self.has_stepped = True
        if self.is_over and self.mode is AutoresetMode.NEXT_STEP:
            return self.reset_as_step()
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
    """What is pending depends on timing, so no precondition may: Hypothesis needs the same draws on every replay."""

    envs = None

    def __init__(self, threads):
        super().__init__()
        self.threads = threads

    @initialize(
        mode=st.sampled_from(AutoresetMode),
        width=st.sampled_from([5, WIDE]),
        shared_memory=st.booleans(),
        num_workers=st.sampled_from([None, 0, 1, 3]),
        max_concurrency=st.sampled_from([None, None, 2]),
        copy=st.booleans(),
        max_restarts=st.sampled_from([0, 99]),
        begins_with_send=st.booleans(),
    )
    def start(self, mode, width, begins_with_send, **options):
        options["max_restarts"] *= options["num_workers"] != 0
        options |= {"threads": True, "shared_memory": True, "max_restarts": 0} if self.threads else {"context": QUICK}
        env_fns = counters(N, [1, 2, 3, 5], width=width)
        self.envs = AsyncVectorEnv(env_fns, autoreset_mode=mode, **options)
        self.models = [Model(env_fn, mode) for env_fn in env_fns]
        self.may_restart = options["max_restarts"] > 0
        self.batches_last = options["copy"] or self.may_restart
        self.pending, self.outlasted, self.kept = {}, set(), []
        if begins_with_send:
            self.send_reset(ALL, None, False)
            self.recv(None, None)
        else:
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
        self.outlasted -= set(ids)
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

        if len(ids) < N and not self.outlasted and self.refuses(ids, attempt):
            return
        if self.pending.keys() & set(ids) and self.envs.max_concurrency is not None:
            return  # the limit can hold a step back until it is dropped, which the model cannot know
        self.pending = {env_id: row for env_id, row in self.pending.items() if env_id not in ids}
        self.outlasted -= set(ids)
        observations, infos = attempt()
        expected = [{}] * N
        for env_id in ids:
            self.models[env_id].received, expected[env_id] = self.models[env_id].reset(options={})
        assert_same((observations, infos), (np.array([model.received for model in self.models]), batch_infos(expected)))

    @rule(actions=actions)
    def step(self, actions):
        if not self.refuses(ALL, lambda: self.envs.step(actions)):
            self.pending = {i: model.step(actions[i]) for i, model in enumerate(self.models)}
            self.check_steps(self.envs.step(actions), ALL)

    @rule(actions=actions)
    def step_until_the_infos_are_in_columns(self, actions):
        self.recv(None, None)
        for _ in range(8):
            self.step(actions)

    @rule(ids=subsets, actions=actions)
    def send(self, ids, actions):
        if not self.refuses(ids, lambda: self.envs.send(actions[ids], ids)):
            self.envs.send(actions[ids], ids)
            self.pending.update({i: self.models[i].step(actions[i]) for i in ids})

    @rule(ids=subsets, seed=st.none() | st.integers(0, 99), as_lists=st.booleans())
    def send_reset(self, ids, seed, as_lists):
        seeds = [None if seed is None else seed + i for i in ids]
        options = [{"task": i if as_lists else "any"} for i in ids]
        given = {"seed": seeds, "options": options} if as_lists else {"seed": seed, "options": {"task": "any"}}
        if not self.refuses(ids, lambda: self.envs.send_reset(ids, **given)):
            self.envs.send_reset(ids, **given)
            for row, i in enumerate(ids):
                self.pending[i] = self.models[i].reset_as_step(seed=seeds[row], options=options[row])

    @rule(ids=subsets, only_pending=st.booleans())
    def recv_chosen(self, ids, only_pending):
        ids = [i for i in ids if i in self.pending or not only_pending]
        if not self.pending.keys() >= set(ids):
            with pytest.raises(NoAsyncCallError):
                self.envs.recv(env_ids=ids)
            return
        steps = self.envs.recv(env_ids=ids)
        assert steps.env_ids.tolist() == ids
        self.check_steps(steps, ids)

    @rule(are_taken=st.booleans())
    def look_at_the_ready(self, are_taken):
        ready = self.envs.ready_ids.tolist()
        assert ready == sorted(self.pending.keys() & ready)
        if are_taken:
            self.check_steps(self.envs.recv(timeout=0, env_ids=ready), ready)

    @rule(ids=subsets, steps=st.integers(0, 4))
    def apply(self, ids, steps):
        def swap(env, steps):
            before, env.steps = env.steps, steps
            return env.episode, before, env.last_seed, env.last_options

        if not self.refuses(ids, lambda: self.envs.apply(swap, steps, env_ids=ids)):
            assert self.envs.apply(swap, steps, env_ids=ids) == tuple(swap(self.models[i].env, steps) for i in ids)

    @rule(ids=subsets)
    def render(self, ids):
        if not self.refuses(ids, lambda: self.envs.render(env_ids=ids)):
            assert_same(self.envs.render(env_ids=ids), tuple(self.models[i].env.render() for i in ids))

    @rule(count=st.none() | st.integers(0, N), timeout=st.sampled_from([None, 0]))
    def recv(self, count, timeout):
        if count is not None and count > len(self.pending):
            with pytest.raises(NoAsyncCallError):
                self.envs.recv(count)
            return
        try:
            steps = self.envs.recv(count, timeout)
        except multiprocessing.TimeoutError:
            self.outlasted = set(self.pending)  # while one of them is pending, any reset discards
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

    @rule(env_id=st.sampled_from(ALL), in_lock_step=st.booleans(), actions=actions)
    def fail_and_reset(self, env_id, in_lock_step, actions):
        self.recv(None, None)
        self.reset([env_id])
        self.envs.call_each("arm", [("step", fail)], env_ids=[env_id])
        self.models[env_id].has_stepped = True
        with pytest.raises(KeyError):
            self.envs.step(actions) if in_lock_step else self.envs.send(actions) or self.envs.recv()
        for i in set(ALL) - {env_id}:
            self.models[i].step(actions[i])
        self.reset(ALL)

    @precondition(lambda self: self.may_restart)
    @rule(env_id=st.sampled_from(ALL), in_a_step=st.booleans(), actions=actions)
    def kill(self, env_id, in_a_step, actions):
        self.recv(None, None)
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
    def what_was_sent_and_not_received_is_pending(self):
        assert self.envs.pending_ids.tolist() == sorted(self.pending)

    @invariant()
    def exactly_those_that_have_stepped_are_timed(self):
        seconds = self.envs.step_seconds
        assert all(self.models[i].has_stepped in (seconds[i] > 0, None) for i in ALL if i not in self.pending)

    @invariant()
    def kept_batches_are_unchanged(self):
        assert all(np.array_equal(batch, original) for batch, original in self.kept)


@in_rounds
@pytest.mark.parametrize("threads", [False, True])
def test_any_order_of_calls_gives_the_results_of_the_models(turn, threads):
    options = settings(max_examples=times(60) // ROUNDS, stateful_step_count=50)
    run_state_machine_as_test(hypothesis.seed(turn)(lambda: Machine(threads)), settings=options)
