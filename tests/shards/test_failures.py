import multiprocessing
from functools import partial

import numpy as np
import pytest
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode

from spacecodec import WorkerError, wrappers
from tests.envs import WIDE, Gate, counters, fail, hang
from tests.helpers import assert_same, is_gone, shown, wait_until
from tests.shards.envs import SIZES, Clocks, clocks, synced
from tests.systems import kill_self

N = sum(SIZES)
ONES = np.ones(N, int)
IS_LAST = np.arange(N) >= 3


def arm(envs, trap):
    """In the last shard's next step."""
    envs.apply(lambda shard: shard.results.update(infos=lambda: trap() or {}), env_ids=envs.shards[2])


def test_an_error_names_its_shard_and_leaves_the_others_results(make_both):
    envs = make_both(clocks())
    envs.reset()
    arm(envs, fail)
    with pytest.raises(KeyError, match="the simulator broke") as raised:
        envs.step(ONES)
    assert "Raised in shard 2." in shown(raised.value)
    assert envs.pending_ids.tolist() == [0, 1, 2]
    assert envs.recv(1).env_ids.tolist() == [0, 1]
    assert envs.recv().observations[:, 1].tolist() == [1]


def test_a_wrapper_asks_for_a_reset_of_a_shard_that_has_raised(make_both):
    envs = wrappers.RecordEpisodeStatistics(make_both(clocks()))
    envs.reset()
    arm(envs.unwrapped, fail)
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step(ONES)
    with pytest.raises(ResetNeeded, match=r"Reset environments \[3, 4, 5\]"):
        envs.step(ONES)


def test_recv_gives_the_first_shards_to_finish_and_times_out_on_the_rest(make, tmp_path):
    envs, gate = make(clocks()), Gate(tmp_path)
    envs.reset()
    arm(envs, gate)
    envs.send(ONES)
    with pytest.raises(multiprocessing.TimeoutError, match=r"after 0.05 second.* Shards \[.*2\] have not answered"):
        envs.recv(4, timeout=0.05)
    wait_until(lambda: envs.ready_ids.tolist() == [0, 1, 2])
    assert sorted(envs.recv(3).env_ids) == [0, 1, 2]
    gate.open()
    assert envs.recv(1).env_ids.tolist() == [3, 4, 5]
    seconds = envs.step_seconds
    assert len(seconds) == N
    assert seconds[3] == seconds[5] > 0


def test_a_dead_worker_is_an_error_with_the_ids_of_its_rows(make):
    envs = make(clocks())
    envs.reset()
    arm(envs, kill_self)
    with pytest.raises(WorkerError, match=r"The worker of shards \[2\]") as raised:
        envs.step(ONES)
    assert raised.value.env_ids == (3, 4, 5)


@pytest.mark.parametrize("width", [2, WIDE])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_restart_ends_every_episode_of_the_shard(make, mode, width):
    envs = make(clocks(mode=mode, width=width), max_restarts=1)
    envs.reset(seed=0)
    last = envs.step(ONES)[0]
    arm(envs, kill_self)
    with pytest.warns(RuntimeWarning, match=r"The worker of shards \[2\] .* was replaced"):
        observations, rewards, terminations, truncations, infos = envs.step(ONES)
    assert_same((rewards[3:], terminations[3:], truncations), (np.zeros(3), np.zeros(3, bool), IS_LAST))
    assert_same(envs.is_transition, ~IS_LAST)
    if mode is AutoresetMode.SAME_STEP:
        assert_same(infos["_final_obs"], terminations | truncations)
        assert_same(np.stack(infos["final_obs"][3:]), last[3:])
        assert infos["final_obs"][0][1] == 2
        observations, infos = last, infos["final_info"]
    assert_same((observations[3:], infos), (last[3:], {"restarted": IS_LAST, "_restarted": IS_LAST}))
    if mode is AutoresetMode.DISABLED:
        with pytest.raises(ResetNeeded, match="Shard 2 has failed or is new, so reset all of its environments"):
            envs.reset(options={"reset_mask": np.arange(N) == 4})
        envs.reset(options={"reset_mask": terminations | truncations})
    elif mode is AutoresetMode.NEXT_STEP:
        envs.step(ONES)
    assert envs.is_first[3:].all()
    assert envs.step(ONES)[0][3:, 1].tolist() == [1, 1, 1]
    assert envs.is_transition[3:].all()


def test_a_stuck_shard_is_replaced(make):
    envs = make(clocks(), max_restarts=1, step_timeout=0.5)
    envs.reset()
    arm(envs, hang)
    with pytest.warns(RuntimeWarning, match="took longer than step_timeout"):
        assert_same(envs.step(ONES)[3], IS_LAST)


def test_a_replacement_gets_the_attributes_that_were_set(make):
    envs = make(synced(counters(N)), max_restarts=1)
    envs.reset()
    envs.set_attr("note", list("abcdef"))
    envs.call("set_wrapper_attr", "length", 7)
    envs.processes[-1].kill()
    with pytest.warns(RuntimeWarning, match="was replaced"):
        envs.step(ONES)
    assert (envs.get_attr("note"), envs.get_attr("length")) == (tuple("abcdef"), (7,) * N)


def test_closing_closes_each_shard_and_ends_its_worker(make, tmp_path):
    def shard(name):
        env = Clocks(2)
        env.close_extras = (tmp_path / name).touch
        return env

    envs = make([partial(shard, name) for name in "abc"])
    pids = [process.pid for process in envs.processes]
    envs.close()
    assert sorted(path.name for path in tmp_path.iterdir()) == list("abc")
    assert all(map(is_gone, pids))
