import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode

from spacecodec import WorkerError
from spacecodec._engine.parent import supervisor
from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, Counter, Sampler, Scripted, counters, fail, hang, ragged_space
from tests.helpers import assert_same, is_gone, is_lent, times, wait_until
from tests.systems import KILLED, QUICK, kill_self

pytestmark = pytest.mark.filterwarnings("ignore:The worker of:RuntimeWarning")


def kill(envs, worker):
    process = envs.processes[worker]
    process.kill()
    wait_until(lambda: is_gone(process.pid))


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize(("width", "copy"), [(5, False), (WIDE, True)])
def test_a_restart_is_a_truncation_of_all_the_workers_environments(make, mode, width, copy):
    envs = make(counters(4, width=width), num_workers=2, max_restarts=1, autoreset_mode=mode, copy=copy)
    envs.reset(seed=0)
    envs.step([1] * 4)[0][:] = -1
    envs.call_each("arm", [("step", kill_self)], env_ids=[1])
    with pytest.warns(RuntimeWarning, match=KILLED):
        observations, rewards, terminations, truncations, infos = envs.step([2] * 4)
    assert (rewards.tolist(), truncations.tolist()) == ([0, 0, 1, 1], [True, True, False, False])
    assert not terminations.any()
    if mode is AutoresetMode.SAME_STEP:
        assert (observations[:2, 4:] == 0).all()
        observations, infos = np.stack(infos["final_obs"][:2]), infos["final_info"]
    assert (observations[:2, 1:] == 1).all()
    assert infos["restarted"].tolist() == [True, True, False, False]
    first = 0 if mode is AutoresetMode.NEXT_STEP else 1
    assert envs.step([3] * 4)[0][:, 2].tolist() == [first, first, 3, 3]


@pytest.mark.needs("changes to a mapped file")
@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_worker_that_dies_halfway_through_an_observation_leaves_no_mixed_row(tmp_path, max_restarts):
    """Only without restarts is it written in place."""

    def half_readable():
        signal.signal(signal.SIGBUS, signal.SIG_DFL)  # in place of the handlers of pytest and the sanitizers
        observation = np.memmap(tmp_path / "frame", np.int64, "w+", shape=WIDE)
        observation[:] = 7
        os.truncate(observation.filename, observation.nbytes // 2)
        return np.asarray(observation)

    env_fn = partial(Scripted, gymnasium.spaces.Box(1, 2, (WIDE,), np.int64), obs=half_readable)
    with AsyncVectorEnv([env_fn], context=QUICK, copy=False, max_restarts=max_restarts) as envs:
        observations = envs.reset()[0]
        first = observations.copy()
        with pytest.warns(match="SIGBUS") if max_restarts else pytest.raises(WorkerError, match="SIGBUS"):
            envs.step([0])
        assert_same(observations, first if max_restarts else 0 * first)


def test_any_thread_can_replace_a_worker(make):
    envs = make(counters(1), max_restarts=1)
    envs.reset()
    kill(envs, 0)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(envs.step, [0]).result()[4]["restarted"].all()


def test_new_seeds_are_derived_from_the_old_ones(make):
    def seeds_after_restarts(seed):
        envs, found = make(counters(2), num_workers=1, max_restarts=2), []
        envs.reset(seed=seed)
        for _ in range(2):
            kill(envs, 0)
            envs.step([0, 0])
            envs.step([0, 0])
            found += envs.get_attr("last_seed")
        return found

    seeds = seeds_after_restarts(0)
    assert seeds == seeds_after_restarts(0)
    assert len({0, 1, *seeds, *seeds_after_restarts(1)}) == 10


def test_a_stuck_step_is_restarted_until_the_limit(make):
    envs = make([Counter, partial(Counter, traps={"step": hang})], max_restarts=1, step_timeout=0.3)
    envs.reset()
    with pytest.warns(RuntimeWarning, match="step_timeout=0.3"):
        assert envs.step([0, 0])[3].tolist() == [False, True]
    envs.step([0, 0])
    with pytest.raises(WorkerError, match="step_timeout.*max_restarts=1"):
        envs.step([0, 0])


def test_the_timeout_counts_neither_a_neighbours_step_nor_the_callers_absence(make):
    slow = partial(Scripted, reward=lambda: time.sleep(0.2) or 1, info={"large": bytes(10 << 20)})
    envs = make([slow] * 6, num_workers=1, step_timeout=0.9)
    envs.reset()
    envs.step_async([0] * 6)
    time.sleep(1.2)
    assert envs.step_wait()[1].tolist() == [1] * 6


def test_an_exception_is_never_hidden_by_a_restart(make, tmp_path):
    def make_env():
        if (tmp_path / "made").exists():
            fail()
        (tmp_path / "made").touch()
        return Counter(traps={"step": fail})

    envs = make([make_env], max_restarts=5)
    envs.reset()
    with pytest.raises(KeyError):
        envs.step([0])
    kill(envs, 0)
    with pytest.raises(KeyError):  # from the constructor of the replacement
        envs.step([0])
    (tmp_path / "made").unlink()
    assert envs.reset()[0][0, 1] == 1


def test_a_call_or_a_reset_is_given_to_the_replacement(make_any):
    envs = make_any([partial(gymnasium.make, "FrozenLake-v1", render_mode="ansi")] * 2, max_restarts=2)
    envs.reset(seed=0)
    kill(envs, 0)
    assert all("FHFH" in frame for frame in envs.render())
    assert envs.step([0, 0])[3].tolist() == [True, False]
    kill(envs, 0)
    envs.reset(seed=7)
    assert envs.np_random_seed == (7, 8)
    assert "restarted" not in envs.step([0, 0])[4]


def test_the_last_observation_of_any_space_survives(make):
    envs = make([partial(Sampler, ragged_space())], max_restarts=1)
    before = envs.reset()[0]
    kill(envs, 0)
    assert_same(envs.step([0])[0], before)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_workers_killed_at_random_moments_never_give_a_wrong_row(make, batch_size):
    envs = make(counters(4, width=WIDE), max_restarts=1000, autoreset_mode="Disabled")
    last, random, restarts, done = envs.reset(seed=0)[0].copy(), np.random.default_rng(0), 0, threading.Event()

    def assassin():
        while not done.wait(random.uniform(0, 0.1 if QUICK == "fork" else 6)):
            process = envs.processes[random.integers(len(envs.processes))]
            process.kill()

    thread = threading.Thread(target=assassin)
    thread.start()
    try:
        ids, was_restarted = np.arange(4), np.zeros(4, bool)
        while restarts < times(20):
            if batch_size is None:
                observations, _, _, truncations, infos = envs.step(ids + 1)
            else:
                envs.send(ids + 1, ids)
                observations, _, _, truncations, infos, ids = envs.recv(batch_size)
            assert truncations.tolist() == infos.get("restarted", np.zeros(len(ids), bool)).tolist()
            for row, env_id, truncated in zip(observations, ids, truncations, strict=True):
                steps = 1 if was_restarted[env_id] else last[env_id, 2] + 1
                assert_same(
                    row, last[env_id] if truncated else np.r_[env_id, 1, steps, env_id + 1, np.full(WIDE - 4, steps)]
                )
                last[env_id], was_restarted[env_id] = row, truncated
            restarts += truncations.sum()
    finally:
        done.set()
        thread.join()


def test_a_neighbours_crash_does_not_hide_an_exception(make):
    envs = make(counters(2), num_workers=1, max_restarts=1)
    envs.reset()
    envs.call_each("arm", [("step", fail), ("step", kill_self)])
    with pytest.raises(KeyError):
        envs.step([0, 0])


def test_a_second_death_is_reported_although_the_first_was_not_yet_received(make):
    envs = make(counters(2), num_workers=1, max_restarts=2, autoreset_mode="SameStep")
    envs.reset()
    kill(envs, 0)
    envs.send([0], [0])
    envs.get_attr("label", env_ids=[1])  # the replacement has answered both
    kill(envs, 0)
    envs.get_attr("label", env_ids=[1])
    assert envs.recv().truncations.tolist() == [True]
    envs.send([0], [0])
    assert envs.recv().truncations.tolist() == [True]


def test_a_replacement_that_hangs_as_it_starts_is_timed_too(make, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "MIN_START_SECONDS", 0)
    envs = make([lambda: hang() if any(tmp_path.iterdir()) else Counter()], max_restarts=1, step_timeout=0.1)
    envs.reset()
    (tmp_path / "broken").touch()
    kill(envs, 0)
    with pytest.raises(WorkerError, match="step_timeout"):
        envs.step([0])


@pytest.mark.needs("page tables")
def test_lent_batches_outlast_restarts_and_the_callers_changes_reach_no_replacement():
    with AsyncVectorEnv(counters(3, width=WIDE), max_restarts=9, autoreset_mode="Disabled") as envs:
        envs.reset()
        kept = []
        for turn in range(9):
            before = envs.step([turn] * 3)[0]
            assert turn > 0 or is_lent(before)
            truth = before.copy()
            if turn == 7:
                before[:] = -1
            kill(envs, turn % 3)
            after = envs.step([turn] * 3)[0]
            assert_same(after[turn % 3], truth[turn % 3])
            kept = [*kept[-1:], (after, after.copy())]
            assert all(np.array_equal(batch, original) for batch, original in kept)
