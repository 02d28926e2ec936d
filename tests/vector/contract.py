"""Test bodies for any class with Gymnasium's interface. A subclass supplies the fixture `make`."""

import multiprocessing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space

from spacecodec import WorkerError
from tests.envs import WIDE, Counter, Gate, Sampler, counters, fail, nested_space, ragged_space
from tests.helpers import assert_same, assert_same_rollout, shown, wait_until
from tests.systems import kill_self
from tests.vector.control import ControlContract

ONES = np.ones(3, np.int64)


class GymnasiumContract:
    """What Gymnasium's own class passes too."""

    def test_attributes(self, make):
        env_fns = counters(3)
        envs = make(env_fns, autoreset_mode="SameStep")
        assert (envs.num_envs, envs.env_fns, envs.render_mode, envs.closed) == (3, env_fns, "rgb_array", False)
        assert envs.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        assert envs.metadata["render_fps"] == 5
        assert envs.single_action_space == spaces.Discrete(100)
        assert envs.observation_space == batch_space(Counter().observation_space, 3)
        assert envs.unwrapped is envs
        assert isinstance(envs, gymnasium.vector.AsyncVectorEnv)

    @pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
    def test_trajectories_equal_the_synchronous_ones(self, make, mode):
        def tidy(result):  # Gymnasium's two classes give the keys of a final step in different orders
            return *result[:-1], dict(sorted(result[-1].items()))

        env_fns = [lambda: gymnasium.make("CartPole-v1")] * 3
        assert_same_rollout(make(env_fns, autoreset_mode=mode), SyncVectorEnv(env_fns, autoreset_mode=mode), 60, tidy)

    def test_with_autoreset_disabled_a_finished_environment_steps_on(self, make):
        envs = make(counters(3, [1, 1, 9]), autoreset_mode=AutoresetMode.DISABLED)
        envs.reset()
        assert envs.step(ONES)[2].tolist() == [True, True, False]
        observations, infos = envs.reset(options={"reset_mask": np.array([True, False, False]), "level": 2})
        assert observations[:, 1:3].tolist() == [[2, 0], [1, 1], [1, 1]]
        assert infos["_episode_number"].tolist() == [True, False, False]
        assert envs.get_attr("last_options") == ({"level": 2}, None, None)
        assert envs.step(ONES)[0][:, 2].tolist() == [1, 2, 2]

    def test_seeds(self, make):
        envs = make(counters(3))
        envs.reset(seed=5)
        assert envs.np_random_seed == (5, 6, 7)
        assert envs.np_random[1].random() == np.random.default_rng(6).random()
        envs.reset(seed=[1, None, 9])
        assert envs.get_attr("last_seed") == (1, None, 9)
        with pytest.raises((ValueError, AssertionError), match="length"):
            envs.reset(seed=[1])

    def test_calls_and_attributes(self, make):
        envs = make(counters(3))
        assert envs.call("echo", 1, key=2) == tuple((i, (1,), {"key": 2}) for i in range(3))
        assert envs.call(name="echo", key=2) == tuple((i, (), {"key": 2}) for i in range(3))
        envs.call_async("label")
        assert envs.call_wait(timeout=30) == (0, 1, 2)
        envs.set_attr("note", "same")
        assert envs.get_attr("note") == ("same",) * 3
        envs.set_attr("note", [4, 5, 6])
        assert envs.get_attr("note") == (4, 5, 6)
        assert [frame[0, 0, 0] for frame in envs.render()] == [0, 1, 2]
        with pytest.raises(ValueError):
            envs.set_attr("note", [1, 2])

    def test_calls_out_of_order(self, make):
        envs = make(counters(3))
        starts = {
            "reset": envs.reset_async,
            "step": partial(envs.step_async, ONES),
            "call": partial(envs.call_async, "label"),
        }
        for name, start in starts.items():
            with pytest.raises(NoAsyncCallError) as caught:
                getattr(envs, f"{name}_wait")()
            assert caught.value.name == name
            start()
            for other in (*starts.values(), partial(envs.set_attr, "note", 1)):
                with pytest.raises(AlreadyPendingCallError) as caught:
                    other()
                assert caught.value.name == name
            getattr(envs, f"{name}_wait")()
        envs.close()
        envs.close()
        for start in starts.values():
            with pytest.raises(ClosedEnvironmentError):
                start()

    def test_observation_modes(self, make):
        env_fns = [partial(Sampler, spaces.Box(0, high, (2,))) for high in (1, 2, 3)]
        envs = make(env_fns, observation_mode="different")
        assert envs.observation_space.high[:, 0].tolist() == [1, 2, 3]
        pair = spaces.Box(0, 9, (3, 2)), spaces.Box(0, 9, (2,))
        envs = make(env_fns, observation_mode=pair)
        assert (envs.observation_space, envs.single_observation_space) == pair
        assert envs.reset()[0] in pair[0]

    def test_nested_observations_and_actions(self, make):
        env_fns = [partial(Sampler, nested_space(), nested_space())] * 3
        envs, oracle = make(env_fns), SyncVectorEnv(env_fns)
        assert_same_rollout(envs, oracle, 6)
        assert_same(envs.get_attr("actions"), oracle.get_attr("actions"))

    def test_close_reaches_each_environment(self, make, tmp_path):
        make([partial(Counter, traps={"close": (tmp_path / str(i)).touch}) for i in range(3)]).close()
        assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


class WaitingContract:
    """What it passes because its environments run beside the caller."""

    def test_a_wait_times_out(self, make, tmp_path):
        envs = make(counters(3, traps={"step": Gate(tmp_path)}))
        envs.reset()
        envs.step_async(ONES)
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.05)


class SpacecodecContract(GymnasiumContract, ControlContract):
    """What we add, wherever the environments run."""

    def test_every_kind_of_space(self, make):
        env_fns = [partial(Sampler, ragged_space(), ragged_space())] * 3
        envs, oracle = make(env_fns), SyncVectorEnv([partial(with_spaces, ragged_space())] * 3)
        oracle.envs = [env_fn() for env_fn in env_fns]
        assert_same_rollout(envs, oracle, 6)
        assert_same(envs.get_attr("actions"), oracle.get_attr("actions"))

    @pytest.mark.parametrize("method", ["step", "reset"])
    def test_an_exception_arrives_as_itself_and_reset_carries_on(self, make, method):
        envs = make(counters(3))
        envs.reset()
        envs.call_each("arm", [(method, fail)], env_ids=[1])
        with pytest.raises(KeyError, match="the simulator broke") as caught:
            envs.step(ONES) if method == "step" else envs.reset()
        assert "environment 1" in shown(caught.value)
        assert "in fail" in shown(caught.value)
        assert envs.get_attr("steps" if method == "step" else "episode") == (
            (1, 0, 1) if method == "step" else (2, 1, 2)
        )
        envs.reset()
        assert envs.step(ONES)[0][:, 2].tolist() == [1, 1, 1]

    def test_a_failed_constructor_raises_its_own_exception(self, make):
        with pytest.raises(KeyError) as caught:
            make([Counter, Counter, partial(Counter, traps={"init": fail})])
        assert "environment 2" in shown(caught.value)

    def test_name_is_the_methods_own_keyword_unless_it_names_the_method(self, make):
        envs = make(counters(1))
        envs.call_async(name="label")
        assert (envs.call_wait(), envs.call("echo", name="x")) == ((0,), ((0, (), {"name": "x"}),))

    def test_after_a_failed_call_step_carries_on(self, make):
        envs = make(counters(3))
        envs.reset()
        with pytest.raises(KeyError):
            envs.call("run", fail)
        with pytest.raises(AttributeError, match="missing"):
            envs.get_attr("missing")
        assert envs.step(ONES)[0][:, 2].tolist() == [1, 1, 1]


class ConcurrentContract(SpacecodecContract, WaitingContract):
    """What takes workers that run beside the caller, on every transport."""

    def test_a_late_reply_is_never_taken_for_a_later_one(self, make, tmp_path):
        envs, gates = make(counters(3)), [Gate(tmp_path, name) for name in "ab"]
        envs.reset()
        envs.call_async("run", gates[0])
        with pytest.raises(multiprocessing.TimeoutError):
            envs.call_wait(0.02)
        envs.call_async("label")
        gates[0].open()
        assert envs.call_wait() == (0, 1, 2)
        envs.call("arm", "step", gates[1])
        envs.step_async(ONES)
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0)
        envs.reset_async()
        with pytest.raises(multiprocessing.TimeoutError):
            envs.reset_wait(0.02)
        gates[1].open()
        assert envs.reset_wait()[0][:, 1:3].tolist() == [[2, 0]] * 3
        assert envs.step(7 * ONES)[0][:, 2:4].tolist() == [[1, 7]] * 3

    def test_recv_takes_the_first_to_finish(self, make, tmp_path):
        envs, gate = make(counters(3)), Gate(tmp_path)
        envs.reset()
        envs.call_each("arm", [("step", gate)], env_ids=[1])
        envs.send([20, 0, 10], [2, 0, 1])  # when packed, 0 is ahead of 1 in their worker
        steps = envs.recv(2)
        assert sorted(steps.env_ids) == [0, 2]
        assert steps.observations[:, 3].tolist() == (10 * steps.env_ids).tolist() == (2 * steps.rewards).tolist()
        assert steps.infos["steps"].tolist() == [1, 1]
        with pytest.raises(multiprocessing.TimeoutError, match=r"Environments \[1\] have not answered"):
            envs.recv(1, timeout=0.02)
        wait_until(gate.is_reached)
        gate.open()
        assert envs.recv().observations[:, :4].tolist() == [[1, 1, 1, 10]]

    def test_a_slow_reset_holds_up_only_those_who_wait_for_it(self, make, tmp_path):
        envs, gate = make(counters(3)), Gate(tmp_path)
        envs.reset()
        envs.call_each("arm", [("reset", gate)], env_ids=[2])
        envs.send_reset([2])
        for step in (1, 2):
            envs.send([0, 0], [0, 1])
            assert envs.recv(env_ids=[1, 0]).observations[:, 2].tolist() == [step, step]
        envs.send([0], [0])
        wait_until(lambda: len(envs.ready_ids))
        with pytest.raises(multiprocessing.TimeoutError, match=r"Environments \[2\] have not answered"):
            envs.recv(timeout=0.02, env_ids=[0, 2])
        assert (envs.pending_ids.tolist(), envs.ready_ids.tolist()) == ([0, 2], [0])
        gate.open()
        assert envs.recv(env_ids=[2, 0]).observations[:, :3].tolist() == [[2, 2, 0], [0, 1, 3]]

    def test_a_caller_who_only_looks_gets_past_a_limit_on_concurrency(self, make):
        envs = make(counters(3), max_concurrency=1)
        envs.send_reset()
        wait_until(lambda: len(envs.ready_ids) == 3)
        assert envs.recv(timeout=0).observations[:, 1].tolist() == [1, 1, 1]


class WorkersContract(ConcurrentContract):
    """And where workers can die, and be replaced."""

    def test_a_caller_who_only_looks_gets_what_was_held_behind_a_dead_worker(self, make):
        envs = make(counters(2, width=WIDE), max_concurrency=1)
        envs.reset()
        envs.call_each("arm", [("step", kill_self)], env_ids=[0])
        envs.send([0, 0])
        with pytest.raises(WorkerError):
            envs.recv()
        wait_until(lambda: envs.ready_ids.tolist() == [1])
        assert envs.recv(timeout=0).observations[:, :3].tolist() == [[1, 1, 1]]

    def test_a_caller_who_only_looks_learns_of_a_dead_worker(self, make):
        envs = make(counters(3))
        envs.call_each("arm", [("reset", kill_self)], env_ids=[2])
        envs.send_reset([2])
        wait_until(lambda: envs.ready_ids.tolist() == [2])
        with pytest.raises(WorkerError) as caught:
            envs.recv(1, timeout=0)
        assert caught.value.env_ids == (2,)
        assert len(envs.pending_ids) == 0

    def test_a_sent_reset_is_given_to_the_replacement_of_a_dead_worker(self, make):
        envs = make(counters(3), max_restarts=1)
        envs.reset()
        envs.call_each("arm", [("reset", kill_self)], env_ids=[2])
        envs.send_reset([2], seed=[5], options={"task": 1})
        with pytest.warns(RuntimeWarning, match="restart 1 of 1"):
            wait_until(lambda: len(envs.ready_ids), 60)
        assert not envs.recv().truncations.any()
        assert envs.apply(lambda env: (env.last_seed, env.last_options), env_ids=[2]) == ((5, {"task": 1}),)
        assert not envs.step(ONES)[3].any()

    def test_a_dead_worker_is_a_worker_error(self, make):
        envs = make(counters(3))
        envs.reset()
        envs.call_each("arm", [("step", kill_self)], env_ids=[2])
        for attempt in (partial(envs.step, ONES), envs.reset):
            with pytest.raises(WorkerError) as caught:
                attempt()
            assert caught.value.env_ids == (2,)

    def test_a_dead_worker_is_replaced(self, make):
        envs = make(counters(3), max_restarts=1)
        envs.reset(seed=0)
        before = envs.step(ONES)[0]
        envs.call_each("arm", [("step", kill_self)], env_ids=[2])
        with pytest.warns(RuntimeWarning, match=r"environments \[2\].*restart 1 of 1"):
            observations, rewards, terminations, truncations, infos = envs.step(ONES)
        assert_same(observations[2], before[2])
        assert (rewards.tolist(), terminations.any()) == ([0.5, 0.5, 0], False)
        assert truncations.tolist() == infos["restarted"].tolist() == [False, False, True]
        assert envs.step(ONES)[0][:, 2].tolist() == [3, 3, 0]


def with_spaces(space):
    """Gymnasium compares spaces with `==`, which for a custom space that lacks it needs the very same object."""
    env = Sampler(space)
    env.observation_space = env.action_space = space
    return env
