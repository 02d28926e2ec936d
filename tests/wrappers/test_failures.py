"""Wrappers after a restart, an environment's exception, a timeout or a refused call."""

import multiprocessing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ResetNeeded
from gymnasium.vector import AutoresetMode, VectorWrapper

from spacecodec import wrappers
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Counter, Gate, Scripted, counters, fail, hang
from tests.helpers import assert_same, is_gone, wait_until
from tests.wrappers.plays import in_process


def stacked(envs):
    return wrappers.FrameStackObservation(wrappers.RecordEpisodeStatistics(envs), 3)


def frames(observations):
    """Each frame as 10 * episode + step."""
    return (10 * observations[..., 1] + observations[..., 2]).tolist()


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("steps_before", [1, 2, 3])
def test_frame_stacks_after_a_restart_are_those_of_the_wrapper_round_each_environment(make, mode, steps_before):
    def stacked_inside(label):  # Gymnasium's keeps the very array, which a Counter reuses
        env = gymnasium.wrappers.TransformObservation(Counter(label, 3), np.copy, None)
        return gymnasium.wrappers.FrameStackObservation(env, 3)

    inside = [partial(stacked_inside, label) for label in range(2)]
    options = {"autoreset_mode": mode, "max_restarts": 1}
    results = []
    for envs in (wrappers.FrameStackObservation(make(counters(2, [3, 3]), **options), 3), make(inside, **options)):
        envs.reset(seed=0)
        for _ in range(steps_before):
            envs.step([1, 2])
        envs.unwrapped.processes[1].kill()
        wait_until(partial(is_gone, envs.unwrapped.processes[1].pid))
        results.append([envs.step([3, 4]) for _ in range(3)])
    if mode is AutoresetMode.DISABLED:  # a replacement resets and steps at once, and its first frame never arrives
        assert [frames(result[0][1]) for result in results[0][1:]] == [[11, 11, 11], [11, 11, 12]]
        results = [each[0] for each in results]
    assert_same(*results)


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_restart_is_not_recorded_nor_counted_and_keeps_the_statistics(make, mode):
    envs = wrappers.RecordEpisodeStatistics(make(counters(2), autoreset_mode=mode, max_restarts=1))
    scaled = wrappers.NormalizeReward(envs)
    envs = wrappers.NormalizeObservation(wrappers.TransformReward(scaled, lambda rewards: rewards - 1))
    envs.reset(seed=0)
    envs.step([2, 4])
    envs.unwrapped.processes[1].kill()
    wait_until(partial(is_gone, envs.unwrapped.processes[1].pid))
    _, rewards, _, _, infos = envs.step([2, 4])
    assert (infos["_episode"].tolist(), scaled.env.episode_count, rewards[1]) == ([False, False], 0, 0)
    assert (round(scaled.return_rms.count), scaled.accumulated_reward[1]) == (3, 0)
    envs.step([2, 4])
    assert scaled.env.episode_returns.tolist() == [3, 0 if mode == "NextStep" else 2]
    assert round(envs.obs_rms.count) == (7 if mode == "NextStep" else 8)  # where its row has a first observation


@pytest.mark.filterwarnings("ignore:.*restart")
def test_a_restart_between_two_episodes_records_none(make):
    envs = wrappers.RecordEpisodeStatistics(make(counters(1, [1]), max_restarts=1))
    envs.reset()
    envs.step([2])
    envs.unwrapped.processes[0].kill()
    wait_until(partial(is_gone, envs.unwrapped.processes[0].pid))
    *_, truncations, infos = envs.step([2])
    assert (truncations.tolist(), infos["_episode"].tolist(), list(envs.length_queue)) == ([True], [False], [1])


def test_an_environments_own_info_is_not_taken_for_a_restart():
    counts = iter(range(9))
    env_fn = partial(Scripted, obs=lambda: [next(counts)] * 2, truncated=True, info={"restarted": True})
    envs = wrappers.FrameStackObservation(in_process([env_fn]), 2)
    envs.reset()
    assert envs.step([0])[0][0, 1].tolist() == [0, 0]


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_result_that_is_lost_inside_a_wrapper_must_be_followed_by_a_reset(error):
    def function(rewards):
        if errors:
            raise errors.pop()
        return rewards

    envs, errors = stacked(wrappers.TransformReward(in_process(counters(2, [1, 1])), function)), [error]
    envs.reset()
    envs.send([0], [1])
    with pytest.raises(error):
        envs.recv()
    envs.send([0], [0])
    assert frames(envs.recv().observations) == [[10, 10, 11]]
    with pytest.raises(ResetNeeded, match=r"Reset environments \[1\]"):
        envs.step([0, 0])
    envs.send_reset([1])
    envs.recv()
    assert frames(envs.step([0, 0])[0]) == [[20, 20, 20], [20, 20, 21]]


def test_a_partial_reset_that_was_interrupted_is_still_partial():
    class Interrupted(AsyncVectorEnv):
        def reset(self, *, seed=None, options=None):
            self.reset_async(seed, options)
            if options:
                raise KeyboardInterrupt
            return self.reset_wait()

    envs = stacked(Interrupted(counters(2), num_workers=0))
    envs.reset()
    envs.step([0, 0])
    with pytest.raises(KeyboardInterrupt):
        envs.reset(options={"reset_mask": np.array([False, True])})
    assert frames(envs.reset_wait()[0]) == [[10, 10, 11], [20, 20, 20]]


def test_a_stack_put_round_running_environments_begins_with_the_first_frame_that_it_sees():
    envs = in_process(counters(1))
    envs.reset()
    assert frames(stacked(envs).step([0])[0]) == [[11, 11, 11]]


def after_a_failed_step(envs):
    """Environment 0 has ended its episode in a step in which environment 1 raised."""
    envs.reset()
    envs.step([2, 2])
    envs.unwrapped.call_each("arm", [("step", fail)], env_ids=[1])
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step([2, 2])
    return envs


def test_a_result_that_survives_a_failed_step_can_be_received(make_both):
    steps = after_a_failed_step(stacked(make_both(counters(2, [2, 9])))).recv()
    assert (frames(steps.observations), steps.infos["episode"]["r"].tolist()) == ([[10, 11, 12]], [2])


def test_a_result_that_survives_a_failed_step_is_seen_even_if_the_caller_drops_it(make_both):
    envs = after_a_failed_step(stacked(make_both(counters(2, [2, 9]))))
    envs.reset(options={"reset_mask": np.array([False, True])})
    envs.send([0], [1])
    assert frames(envs.recv(env_ids=[1]).observations) == [[20, 20, 21]]
    assert frames(envs.step([0, 0])[0]) == [[20, 20, 20], [20, 21, 22]]
    assert list(envs.env.return_queue) == [2]


def test_a_reset_is_needed_where_such_a_result_cannot_be_received(make_both):
    envs = after_a_failed_step(stacked(VectorWrapper(make_both(counters(2, [2, 9])))))
    with pytest.raises(ResetNeeded, match="step that failed.*VectorWrapper"):
        envs.step([0, 0])
    envs.reset()
    assert frames(envs.step([0, 0])[0]) == [[20, 20, 21]] * 2


def test_a_send_reset_that_raised_does_not_make_the_next_step_a_reset(make_both):
    envs = stacked(make_both(counters(2)))
    envs.reset()
    envs.step([2, 2])
    envs.call_each("arm", [("reset", fail)], env_ids=[0])
    envs.send_reset()
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.recv()
    envs.send([2], [0])
    assert frames(envs.recv().observations) == [[10, 11, 12], [20, 20, 20]]


def test_a_refused_call_changes_nothing(make_both):
    envs = stacked(make_both(counters(2)))
    envs.reset()
    envs.send([2, 2])
    for refused in (envs.send_reset, partial(envs.reset, options={"reset_mask": np.array([True, False])})):
        with pytest.raises(AlreadyPendingCallError, match="still stepping"):
            refused()
    assert frames(envs.recv().observations) == [[10, 10, 11]] * 2
    with pytest.raises(TypeError, match="`seed`"):
        envs.reset(seed="one")
    with pytest.raises(ValueError, match="2 actions"):
        envs.step([2])
    assert frames(envs.step([2, 2])[0]) == [[10, 11, 12]] * 2
    assert envs.env.episode_returns.tolist() == [2, 2]


def test_a_reset_is_still_one_after_a_timeout(make, tmp_path):
    envs, gate = stacked(make(counters(2))), Gate(tmp_path)
    envs.reset()
    envs.call_each("arm", [("reset", gate)], env_ids=[1])
    envs.send_reset([1])
    with pytest.raises(multiprocessing.TimeoutError, match="recv"):
        envs.recv(timeout=0.01)
    envs.send([0], [0])
    gate.open()
    assert frames(envs.recv().observations) == [[10, 10, 11], [20, 20, 20]]


@pytest.mark.filterwarnings("ignore:.*force")
def test_an_exception_that_ends_a_with_gives_up_on_a_stuck_step(make):
    envs = stacked(make(counters(1, traps={"step": hang})))
    envs.reset()
    envs.step_async([0])
    with pytest.raises(ZeroDivisionError), envs:
        _ = 1 / 0
    assert envs.closed
