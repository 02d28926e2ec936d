"""A wrapper that has missed a row asks for a reset, and one that has missed none goes on."""

import signal
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ResetNeeded
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from spacecodec import EncodeError, wrappers
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Counter, counters, fail
from tests.systems import signal_self
from tests.wrappers.plays import in_process
from tests.wrappers.test_failures import after_a_failed_step, frames, stacked


def needs_reset(*env_ids):
    return pytest.raises(ResetNeeded, match=rf"Reset environments \[{', '.join(map(str, env_ids))}\]")


@pytest.mark.parametrize("is_first_reset", [False, True])
def test_after_a_failed_reset_only_those_that_were_reset_unseen_need_another(make_both, is_first_reset):
    envs = stacked(make_both(counters(3)))
    is_first_reset or envs.reset()
    envs.call_each("arm", [("reset", fail)], env_ids=[1])
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.reset(options={"reset_mask": np.array([True, True, False])})
    with needs_reset(0):
        envs.step([0, 0, 0])
    envs.reset(options={"reset_mask": np.array([True, is_first_reset, is_first_reset])})
    first = [20, 20, 21] if is_first_reset else [30, 30, 31]
    assert frames(envs.step([0, 0, 0])[0]) == [first, [10, 10, 11], [10, 10, 11]]


def test_a_step_whose_result_was_refused_is_missed(make_both):
    class Misfit(Counter):
        def step(self, action):
            observation, *rest = super().step(action)
            return observation[: 2 if action == 9 else None], *rest

    envs = stacked(make_both([Misfit] * 2))
    envs.reset()
    with pytest.raises(EncodeError, match="shape"):
        envs.step([0, 9])
    with needs_reset(1):
        envs.step([0, 0])


def test_a_last_step_whose_autoreset_raised_is_missed(make_both):
    envs = stacked(make_both(counters(2, [1, 9]), autoreset_mode="SameStep"))
    envs.reset()
    envs.call_each("arm", [("reset", fail)], env_ids=[0])
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step([0, 0])
    with needs_reset(0):
        envs.step([0, 0])


@pytest.mark.parametrize("between", [lambda envs: envs, VectorWrapper])
def test_a_ctrl_c_on_the_way_up_loses_the_rows(make_both, between):
    class Interrupted(VectorWrapper):
        def step(self, actions):
            result = super().step(actions)
            actions[0] and signal_self(signal.SIGINT)
            return result

    envs = stacked(between(Interrupted(make_both(counters(2)))))
    envs.reset()
    with pytest.raises(KeyboardInterrupt):
        envs.step([1, 1])
    with needs_reset(0, 1):
        envs.step([0, 0])
    envs.reset()
    assert frames(envs.step([0, 0])[0]) == [[20, 20, 21]] * 2


def test_a_step_that_ctrl_c_has_left_pending_is_not_missed(make):
    class Interrupted(AsyncVectorEnv):
        def step(self, actions):
            self.step_async(actions)
            actions[0] and signal_self(signal.SIGINT)
            return self.step_wait()

    with stacked(Interrupted(counters(2))) as envs:
        envs.reset()
        with pytest.raises(KeyboardInterrupt):
            envs.step([1, 1])
        with pytest.raises(AlreadyPendingCallError, match="still stepping"):
            envs.step([0, 0])
        envs.step_wait()
        assert frames(envs.step([0, 0])[0]) == [[10, 11, 12]] * 2


@pytest.mark.parametrize("method", ["step", "reset"])
def test_another_librarys_failure_needs_a_reset(method):
    envs = stacked(wrappers.Wrapper(SyncVectorEnv(counters(2))))
    envs.reset()
    envs.unwrapped.envs[1].arm(method, fail)
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step([0, 0]) if method == "step" else envs.reset()
    with needs_reset(0, 1):
        envs.step([0, 0])
    envs.reset(options={"reset_mask": np.array([False, True])})
    with needs_reset(0):
        envs.step([0, 0])
    envs.reset()
    assert len(set(np.array(frames(envs.step([0, 0])[0]))[0] // 10)) == 1


def test_a_call_that_goes_round_a_wrapper_is_noticed():
    envs = stacked(in_process(counters(2)))
    envs.reset()
    envs.unwrapped.send([0], [1])
    envs.unwrapped.recv()
    with needs_reset(1):
        envs.step([0, 0])


def test_an_exception_outside_a_wrapper_costs_it_no_row():
    envs = wrappers.TransformReward(stacked(in_process(counters(1))), lambda rewards: fail() if rewards[0] else rewards)
    envs.reset()
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step([2])
    assert frames(envs.step([0])[0]) == [[10, 11, 12]]


def test_a_wrapper_whose_own_reset_goes_round_its_base_goes_on():
    class Counting(wrappers.Wrapper):
        def reset(self, **arguments):
            self.steps = 0
            return self.env.reset(**arguments)

        def on_step(self, steps):
            self.steps += 1

    envs = Counting(in_process(counters(1)))
    for _ in range(2):
        envs.reset()
        envs.step([0])
    assert envs.steps == 1


@pytest.mark.parametrize("start", ["step", "step_async", "send"])
def test_a_step_that_is_refused_after_a_failed_one_leaves_the_others_results(make_both, start):
    envs = after_a_failed_step(stacked(make_both(counters(2, [2, 9]))))
    with pytest.raises(EncodeError, match="2 actions"):
        getattr(envs, start)([0])
    envs.send([0], [1])
    with pytest.raises(AlreadyPendingCallError, match="still stepping"):
        getattr(envs, start)([0, 0])
    assert (envs.pending_ids.tolist(), envs.env.episode_count) == ([0, 1], 0)
    assert frames(envs.recv(env_ids=[0]).observations) == [[10, 11, 12]]


class Delegate(VectorEnv):
    def __init__(self, inner):
        self.inner, self.metadata, self.reset, self.step = inner, {**inner.metadata}, inner.reset, inner.step
        for name in (
            "num_envs",
            "observation_space",
            "action_space",
            "single_observation_space",
            "single_action_space",
        ):
            setattr(self, name, getattr(inner, name))


def numpy_cartpole():
    return gymnasium.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")


@pytest.mark.parametrize("beneath", [lambda envs: envs, VectorWrapper, Delegate])
@pytest.mark.parametrize("wrap", [stacked, wrappers.Wrapper])
def test_a_partial_reset_is_not_passed_to_one_that_would_reset_all(beneath, wrap):
    bare = numpy_cartpole()
    envs = wrap(beneath(bare))
    envs.reset(seed=0)
    before = bare.state.copy()
    with pytest.raises(ValueError, match="not known to honour `reset_mask`"):
        envs.reset(options={"reset_mask": np.array([True, False])})
    assert (bare.state == before).all()
    envs.step(np.zeros(2, int))
    envs.reset(options={"reset_mask": np.array([True, True])})


def test_nor_through_a_reset_that_drops_its_options():
    class Deaf(VectorWrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=seed)

    for envs in (Deaf(in_process(counters(2))), Delegate(Deaf(SyncVectorEnv(counters(2))))):
        with pytest.raises(ValueError, match=f"{type(envs).__name__} is not known to honour"):
            stacked(envs).reset(options={"reset_mask": np.array([True, False])})


def declared():
    envs = Delegate(SyncVectorEnv(counters(2)))
    envs.inner, envs.metadata["reset_mask"] = None, True
    return envs


@pytest.mark.parametrize(
    "make_envs",
    [
        partial(SyncVectorEnv, counters(2)),
        partial(gymnasium.vector.AsyncVectorEnv, counters(2)),
        lambda: Delegate(SyncVectorEnv(counters(2))),
        declared,
    ],
)
def test_it_is_passed_to_those_that_honour_it(make_envs):
    with stacked(make_envs()) as envs:
        envs.reset()
        envs.step([0, 0])
        assert frames(envs.reset(options={"reset_mask": np.array([True, False])})[0]) == [[20] * 3, [10, 10, 11]]
