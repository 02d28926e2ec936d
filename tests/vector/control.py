"""Test bodies for control over single environments, wherever they run. A subclass supplies the fixture `make`."""

import time
from collections import deque
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode

from tests.envs import Objectives, counters, fail
from tests.helpers import assert_same, wait_until


def ids(*values):
    return np.array(values, np.int64)


class ControlContract:
    def test_a_sent_reset_arrives_beside_steps(self, make):
        envs = make(counters(3, [9, 9, 1]))
        envs.reset()
        assert envs.step([8, 8, 8])[2].tolist() == [False, False, True]
        envs.send([4], [1])
        envs.send_reset([2, 0])
        steps = envs.recv()
        assert steps.observations[:, :4].tolist() == [[0, 2, 0, 0], [1, 1, 2, 4], [2, 2, 0, 0]]
        assert_same(steps[1:4], (np.array([0.0, 2.0, 0.0]), np.zeros(3, bool), np.zeros(3, bool)))
        assert steps.infos["episode_number"].tolist() == [2, 0, 2]
        assert steps.infos["_steps"].tolist() == [False, True, False]
        assert envs.step([6, 6, 6])[0][2, 1:4].tolist() == [2, 1, 6]  # and not the autoreset that was due

    def test_send_reset_takes_seeds_and_options_even_as_the_first_call(self, make):
        envs = make(counters(3), autoreset_mode=AutoresetMode.SAME_STEP)

        def given(env_ids, **keywords):
            envs.send_reset(env_ids, **keywords)
            assert "final_obs" not in envs.recv().infos
            return envs.apply(lambda env: (env.last_seed, env.last_options), env_ids=env_ids)

        assert given([2, 1], seed=10, options={"a": 1}) == ((12, {"a": 1}), (11, {"a": 1}))
        assert envs.get_attr("episode") == (0, 1, 1)
        assert given([2, 0], seed=np.array([7, 8]), options=[None, {"b": 2}]) == ((7, None), (8, {"b": 2}))
        assert given(None, seed=[1, None, 3]) == ((1, None), (None, None), (3, None))
        assert given([1, 0], options=np.array([{"a": 1}, None])) == ((None, {"a": 1}), (None, None))
        assert given([1, 0], options=deque([{}, {"b": 2}])) == ((None, {}), (None, {"b": 2}))
        assert given([]) == ()

    def test_a_mistake_in_send_reset_starts_nothing(self, make):
        envs = make(counters(3))
        envs.send_reset([1])
        for error, message, env_ids, keywords in [
            (AlreadyPendingCallError, "Environment 1 is still resetting", [0, 1], {}),
            (ValueError, "repeated", [0, 0], {}),
            (ValueError, "range", [0, 3], {}),
            (TypeError, "mask", np.array([True, False, False]), {}),
            (TypeError, "flatnonzero", np.nonzero([True, False, True]), {}),
            (ValueError, r"len\(env_ids\)=2", [0, 2], {"seed": [1, 2, 3]}),
            (ValueError, "each of the 2", [0, 2], {"options": [{}]}),
            (ValueError, "reset_mask", [0], {"options": {"reset_mask": np.ones(3, bool)}}),
        ]:
            with pytest.raises(error, match=message):
                envs.send_reset(env_ids, **keywords)
        assert envs.recv().env_ids.tolist() == [1]
        assert envs.get_attr("episode") == (0, 1, 0)

    def test_a_sent_reset_that_raises_leaves_the_others(self, make):
        envs = make(counters(3))
        envs.call_each("arm", [("reset", fail)], env_ids=[1])
        envs.send_reset()
        assert envs.recv(env_ids=[2]).env_ids.tolist() == [2]
        with pytest.raises(KeyError, match="the simulator broke"):
            envs.recv(env_ids=[0, 1])
        assert envs.pending_ids.tolist() == [0]
        envs.send_reset([1])
        assert envs.recv().observations[:, :2].tolist() == [[0, 1], [1, 1]]

    def test_a_sent_reset_has_a_reward_of_the_same_shape(self, make):
        envs = make([partial(Objectives, label) for label in (1, 2)])
        envs.send_reset([0])
        envs.send(ids(4), envs.recv().env_ids)
        envs.send_reset([1])
        assert envs.recv().rewards.tolist() == [[2, 1], [0, 0]]
        envs.send_reset([1, 0])
        assert envs.recv().rewards.tolist() == [[0, 0], [0, 0]]

    def test_recv_gives_the_chosen_in_their_order_and_leaves_the_others(self, make):
        envs = make(counters(4))
        envs.reset()
        envs.send([10, 11, 13], [0, 1, 3])
        with pytest.raises(NoAsyncCallError, match=r"\[2\]"):
            envs.recv(env_ids=[3, 2])
        with pytest.raises(ValueError, match="not both"):
            envs.recv(1, env_ids=[0])
        with pytest.raises(ValueError, match="pass `env_ids=`"):
            envs.recv([0, 1])
        assert len(envs.recv(env_ids=[]).env_ids) == 0
        steps = envs.recv(env_ids=[3, 0])
        assert_same((steps.env_ids, steps.rewards), (ids(3, 0), np.array([6.5, 5.0])))
        assert steps.observations[:, [0, 3]].tolist() == [[3, 13], [0, 10]]
        assert envs.recv(1).observations[:, [0, 3]].tolist() == [[1, 11]]

    def test_pending_and_ready_ids_follow_the_steps(self, make):
        envs = make(counters(3))
        envs.reset_async()
        assert_same((envs.pending_ids, envs.ready_ids), (ids(), ids()))
        envs.reset_wait()
        envs.send_reset([2])
        envs.send([0], [0])
        wait_until(lambda: len(envs.ready_ids) == 2)
        assert_same((envs.pending_ids, envs.ready_ids), (ids(0, 2), ids(0, 2)))
        envs.recv(timeout=0, env_ids=[2])
        assert_same((envs.pending_ids, envs.ready_ids), (ids(0), ids(0)))
        envs.recv()
        envs.close()
        for name in ("pending_ids", "ready_ids", "step_seconds"):
            with pytest.raises(ClosedEnvironmentError, match=name):
                getattr(envs, name)

    def test_the_steps_that_survive_a_failed_lock_step_are_ready(self, make):
        envs = make(counters(3))
        envs.reset()
        envs.call_each("arm", [("step", fail)], env_ids=[1])
        with pytest.raises(KeyError):
            envs.step([1, 2, 3])
        assert_same((envs.pending_ids, envs.ready_ids), (ids(0, 2), ids(0, 2)))
        assert envs.recv(env_ids=[2]).observations[:, 3].tolist() == [3]
        assert envs.recv().env_ids.tolist() == [0]

    def test_apply_saves_and_loads_a_state(self, make):
        envs = make([lambda: gymnasium.make("CartPole-v1")] * 3)
        envs.reset(seed=0)
        (saved,) = envs.apply(lambda env: env.unwrapped.state, env_ids=[2])
        expected = envs.step([1, 1, 1])[0][2]
        assert envs.apply(lambda env, state: setattr(env.unwrapped, "state", state), saved) == (None,) * 3
        assert envs.step([1, 1, 1])[0].tolist() == [expected.tolist()] * 3

    def test_apply_and_render_reach_the_chosen_while_others_step(self, make):
        envs = make(counters(3))
        envs.reset()
        envs.send([0], [1])
        assert envs.apply(lambda env, a, b: env.label * a + b, 10, 1, env_ids=[2, 0]) == (21, 1)
        assert [frame[0, 0, 0] for frame in envs.render(env_ids=[2, 0])] == [2, 0]
        for attempt in (partial(envs.apply, print), partial(envs.render, env_ids=[1])):
            with pytest.raises(AlreadyPendingCallError):
                attempt()
        with pytest.raises(KeyError, match="the simulator broke"):
            envs.apply(lambda env: fail(), env_ids=[0])
        with pytest.raises(TypeError, match="`call` takes a name"):
            envs.apply("label")
        assert envs.recv().env_ids.tolist() == [1]

    def test_step_seconds_single_out_the_slow_environment(self, make):
        envs = make(counters(3))
        envs.reset()
        assert_same(envs.step_seconds, np.full(3, np.nan))
        envs.call_each("arm", [("step", partial(time.sleep, 0.32))], env_ids=[0])
        began = time.perf_counter()
        envs.send([0, 0], [0, 1])
        envs.recv()
        slow, fast, never = seconds = envs.step_seconds
        assert 0.3 <= slow <= time.perf_counter() - began
        assert 0 < fast < 0.3
        assert np.isnan(never)
        envs.send_reset()
        envs.recv()
        envs.call("label")
        assert_same(envs.step_seconds, seconds)
