"""Results that must be right, and must stay right."""

import multiprocessing
import os
from functools import partial

import numpy as np
import pytest

from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, Counter, counters, fail
from tests.helpers import is_lent
from tests.systems import QUICK

ONES = np.ones(3, np.int64)
widths = pytest.mark.parametrize("width", [5, WIDE])


@widths
def test_final_values_are_the_last_steps_although_the_environment_reuses_them(make_both, width):
    envs = make_both(counters(3, [1, 9, 1], width=width), autoreset_mode="SameStep")
    envs.reset()
    observations, *_, infos = envs.step(7 * ONES)
    assert observations[0, :4].tolist() == [0, 2, 0, 0]
    assert infos["final_obs"][0][:4].tolist() == [0, 1, 1, 7]
    assert infos["final_info"].keys() == {"steps", "_steps"}
    assert infos["_final_obs"].tolist() == infos["_episode_number"].tolist() == [True, False, True]


def test_reset_clears_the_pending_autoreset_of_just_those_that_it_resets(make_both):
    envs, options = make_both(counters(3, [1, 1, 1])), {"reset_mask": np.array([True, False, True])}
    envs.reset(seed=np.int64(3))
    assert envs.get_attr("last_seed") == (3, 4, 5)
    envs.step(ONES)
    for _ in range(2):
        envs.reset(options=options)
    assert list(options) == ["reset_mask"]
    assert envs.step(ONES)[0][:, 1:3].tolist() == [[3, 1], [2, 0], [3, 1]]


def test_each_environment_can_have_its_own_options(make_both):
    envs = make_both(counters(3))
    envs.reset(options=[{"a": 1}, None, {"b": 2}])
    assert envs.get_attr("last_options") == ({"a": 1}, None, {"b": 2})


@widths
def test_kept_results_never_change(make_both, width):
    envs = make_both(counters(3, width=width))
    envs.reset()
    rows = [envs.step(ONES)[0][1, 4:] for _ in range(12)]  # a view of a view keeps a loan too
    results = [envs.step(step * ONES) for step in range(12)]
    envs.close()
    assert [set(row.tolist()) for row in rows] == [{step} for step in range(1, 13)]
    for step, (observations, rewards, *_, infos) in enumerate(results):
        assert (observations[:, 4:] == step + 13).all()
        assert (rewards[0], infos["steps"][0]) == (step / 2, step + 13)


@widths
@pytest.mark.parametrize("every", [1, 7])
def test_what_the_caller_does_to_a_batch_never_shows_again(make_both, width, every):
    envs = make_both(counters(3, width=width))
    envs.reset()
    for step in range(1, 30):
        observations = envs.step(ONES)[0]
        assert (observations[1:, 4:] == step).all()
        if step % every == 0:
            observations[1:, -100:] = -1
            assert (envs.reset(options={"reset_mask": np.array([True, False, False])})[0][1:, 4:] == step).all()
            assert observations[1, -1] == -1


def test_rows_stay_whole_when_no_buffer_is_free_for_all_of_them(make_both):
    """Three buffers are on loan, and the last observations lie in both of the others."""
    envs = make_both(counters(3, width=WIDE))
    envs.reset()
    kept = [envs.step(ONES)[0] for _ in range(4)]
    envs.send([1], [0])
    envs.recv()
    envs.call_each("arm", [("step", fail)], env_ids=[0])
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step(ONES)
    for ahead in range(3):
        assert (envs.observations[:, 4:] == [[5 + ahead]] * 3).all()
        envs.step(ONES)
    assert [set(batch[:, 4:].flat) for batch in kept] == [{1}, {2}, {3}, {4}]


@pytest.mark.needs("fork")
def test_a_forked_child_keeps_the_batch_that_it_inherited(make_both):
    envs = make_both(counters(3, width=WIDE))
    envs.reset()
    held = [envs.step(ONES)[0]]
    context = multiprocessing.get_context("fork")
    stepped = context.Event()
    child = context.Process(target=lambda: stepped.wait() and os._exit(int((held[0][:, 4:] != 1).any())))
    child.start()
    held.clear()
    for step in range(2, 12):
        assert (envs.step(ONES)[0][:, 4:] == step).all()
    stepped.set()
    child.join()
    assert child.exitcode == 0


@widths
def test_without_copy_each_batch_is_in_the_same_memory(make_both, width):
    envs = make_both(counters(3, width=width), copy=False)
    first = envs.reset()[0]
    rewards = envs.step(ONES)[1]
    assert np.shares_memory(first, envs.step(3 * ONES)[0])
    assert (first[:, 4:] == 2).all()
    assert rewards.tolist() == [0.5] * 3


@pytest.mark.needs("page tables")
@pytest.mark.parametrize("shared_memory", [True, False])
def test_large_batches_are_lent_from_a_bounded_pool(shared_memory):
    with AsyncVectorEnv(counters(3, width=WIDE), shared_memory) as envs:
        envs.reset()
        assert [is_lent(envs.step(ONES)[0]) for _ in range(9)] == [True] * 9
        envs.reset(options={"reset_mask": np.array([True, False, False])})
        kept = [envs.step(ONES)[0] for _ in range(9)]
        assert list(map(is_lent, kept)) == [True] * 3 + [False] * 6


@widths
def test_a_normal_step_touches_no_pipe(width):
    with AsyncVectorEnv(counters(3, width=width)) as envs:
        envs.reset()
        pool = envs._engine.backend
        before = [pool.last_traffic(worker) for worker in range(3)]
        for _ in range(20):
            envs.step(ONES)
        assert [pool.last_traffic(worker) for worker in range(3)] == before
        envs.call("echo", bytes(1 << 20))
        assert pool.last_traffic(0) > before[0]


def test_max_concurrency_limits_the_environments_that_step_at_once(make):
    context = multiprocessing.get_context(QUICK)
    running, peak, pair = context.Value("i"), context.Value("i"), context.Barrier(2)

    class Busy(Counter):
        def step(self, action):
            with running.get_lock():
                running.value += 1
                peak.value = max(peak.value, running.value)
            pair.wait(20)  # so the limit is also reached
            with running.get_lock():
                running.value -= 1
            return super().step(action)

    envs = make([partial(Busy, i) for i in range(4)], max_concurrency=2)
    envs.reset()
    for step in range(1, 10):
        assert envs.step([0] * 4)[0][:, 2].tolist() == [step] * 4
    assert peak.value == 2
