import multiprocessing
import time
from collections import Counter as Tally

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from tests.envs import Gate, counters, fail
from tests.helpers import wait_until


def test_recv_gives_steps_in_the_order_of_finishing(make, tmp_path):
    envs, gates = make(counters(3), num_workers=None), [Gate(tmp_path, str(i)) for i in range(3)]
    envs.reset()
    envs.call_each("arm", [("step", gate) for gate in gates])
    envs.send([0, 0, 0])
    for env_id in (2, 0, 1):
        gates[env_id].open()
        assert envs.recv(1).env_ids.tolist() == [env_id]


def test_steps_that_finished_while_the_caller_was_away_come_in_the_order_of_finishing(make, tmp_path):
    """Each worker's second environment shows that its first has finished."""
    envs, gates = make(counters(6), num_workers=3), [Gate(tmp_path, str(i)) for i in range(6)]
    envs.reset()
    envs.call_each("arm", [("step", lambda gate=gate: (gate(), time.sleep(0.001))) for gate in gates])
    envs.send([0] * 6)
    for env_id in (4, 0, 2):
        gates[env_id].open()
        wait_until(gates[env_id + 1].is_reached)
    assert envs.recv(3).env_ids.tolist() == [4, 0, 2]
    for gate in gates:
        gate.open()


def test_a_send_does_not_reorder_what_is_left_of_a_lock_step(make, tmp_path):
    envs, gates = make(counters(4), num_workers=2), [Gate(tmp_path, str(i)) for i in range(2)]
    envs.reset()
    for env_id in (3, 2):
        envs.send([0], [env_id])
        envs.recv()
    envs.call_each("arm", [("step", gates[0])], env_ids=[2])
    envs.step_async([0] * 4)
    envs.recv(2)
    envs.call_each("arm", [("step", gates[1])], env_ids=[0])
    envs.send([0], [0])
    gates[0].open()
    assert envs.recv(2).env_ids.tolist() == [2, 3]
    gates[1].open()


def test_none_starves_none_is_lost_and_none_comes_twice(make):
    envs, seen = make(counters(6)), Tally()
    envs.reset()
    envs.send(np.zeros(6, int))
    while min(seen[env_id] for env_id in range(6)) < 50:
        steps = envs.recv(2)
        seen.update(steps.env_ids.tolist())
        assert steps.observations[:, [0, 2]].tolist() == [[env_id, seen[env_id]] for env_id in steps.env_ids]
        envs.send([0, 0], steps.env_ids)
    assert envs.recv().env_ids.tolist() == list(range(6))


def test_the_others_can_be_received_after_one_raises(make):
    envs = make(counters(3))
    envs.reset()
    envs.call_each("arm", [("step", fail)], env_ids=[0])
    envs.send([1, 2, 3])
    with pytest.raises(KeyError):
        envs.recv()
    assert envs.recv().observations[:, 3].tolist() == [2, 3]


def test_only_idle_environments_can_be_touched_while_steps_are_pending(make):
    envs = make(counters(3))
    envs.reset()
    envs.send([5], [1])
    for attempt in (
        lambda: envs.send([0, 0], [0, 1]),
        lambda: envs.step([0, 0, 0]),
        lambda: envs.reset(options={"reset_mask": np.array([True, True, False])}),
        lambda: envs.call("label"),
    ):
        with pytest.raises(AlreadyPendingCallError):
            attempt()
    for attempt in (envs.step_wait, lambda: envs.recv(2)):
        with pytest.raises(NoAsyncCallError):
            attempt()
    envs.set_attr("note", ["two", "zero"], env_ids=[2, 0])
    assert envs.get_attr("note", env_ids=[0, 2]) == ("zero", "two")
    assert envs.call_each("echo", [(1,)], [{"k": 2}], env_ids=np.array([2])) == ((2, (1,), {"k": 2}),)
    assert envs.get_attr("note", env_ids=[]) == ()
    assert envs.reset(options={"reset_mask": np.array([True, False, False])})[0][:, 1].tolist() == [2, 1, 1]
    assert envs.recv().observations[:, :4].tolist() == [[1, 1, 1, 5]]
    assert envs.get_attr("steps") == (0, 1, 0)


def test_attending_to_a_failed_environment_does_not_lose_the_others_results(make):
    envs = make(counters(3))
    envs.reset()
    envs.call_each("arm", [("step", fail)], env_ids=[0])
    with pytest.raises(KeyError):
        envs.step([1, 2, 3])
    envs.reset(options={"reset_mask": np.array([True, False, False])})
    envs.send([4], [0])
    assert envs.recv().observations[:, 3].tolist() == [4, 2, 3]


def test_a_full_reset_waits_for_the_steps_that_send_started_and_discards_them(make, tmp_path):
    envs, gate = make(counters(3)), Gate(tmp_path)
    envs.reset()
    envs.call_each("arm", [("step", gate)], env_ids=[1])
    envs.send([5, 5], [0, 1])
    envs.reset_async()
    with pytest.raises(multiprocessing.TimeoutError):
        envs.reset_wait(0.02)
    gate.open()
    assert envs.reset_wait()[0][:, 1:4].tolist() == [[2, 0, 0]] * 3
    assert len(envs.recv().env_ids) == 0


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_reset_replaces_a_lock_step_only_if_it_has_outlasted_a_wait(make, tmp_path, timeout):
    envs, gate = make(counters(2)), Gate(tmp_path)
    envs.reset()
    envs.call("arm", "step", gate)
    envs.step_async([0, 0])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(timeout)
    gate.open()
    envs.reset()
    with pytest.raises(KeyError):
        envs.call("run", fail)
    envs.step_async([0, 0])
    with pytest.raises(AlreadyPendingCallError):
        envs.reset()


@pytest.mark.parametrize("mask", [[False, True], [True, True]])
def test_a_step_that_outlasted_a_wait_can_be_reset_after_the_others_are_received(make, tmp_path, mask):
    envs, gate = make(counters(2)), Gate(tmp_path)
    envs.reset()
    envs.call_each("arm", [("step", gate)], env_ids=[1])
    envs.step_async([0, 0])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.01)
    envs.send([0], envs.recv(1).env_ids)
    gate.open()
    assert envs.reset(options={"reset_mask": np.array(mask)})[0][1, 1:3].tolist() == [2, 0]
    envs.send([0], [1])
    with pytest.raises(AlreadyPendingCallError):
        envs.reset(options={"reset_mask": np.array([False, True])})
