from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import NoAsyncCallError
from tianshou import env as original
from tianshou.algorithm.algorithm_base import Policy
from tianshou.data import AsyncCollector, Batch, Collector, VectorReplayBuffer

from spacecodec.tianshou import SubprocVectorEnv
from tests.envs import Gate, Sampler, Scripted, counters, fail, nested_space
from tests.helpers import assert_same, is_gone, wait_until
from tests.vector.conftest import SETTINGS, USUAL, factory

CARTPOLE = partial(gymnasium.make, "CartPole-v1")


@pytest.fixture(params=USUAL)
def make(request):
    with factory(SubprocVectorEnv, **SETTINGS[request.param]) as make:
        yield make


def tic_tac_toe():
    from pettingzoo.classic import tictactoe_v3

    return original.PettingZooEnv(tictactoe_v3.env())


def loose():
    """Nothing has the dtype or the shape of its space."""
    lengths = iter(range(1, 99))
    return Scripted(obs=lambda: np.ones(next(lengths) // 3), reward=np.float32(1), terminated=0, info={"a": None})


@pytest.mark.parametrize(
    ("env_fn", "share_memory"),
    [
        (CARTPOLE, False),
        (partial(gymnasium.make, "FrozenLake-v1"), False),
        (partial(gymnasium.make, "FrozenLake-v1"), True),
        (partial(Sampler, nested_space()), False),
        (partial(Scripted, obs=[0.1, 0.2]), False),
        (partial(Scripted, obs=[0.1, 0.2]), True),
        (partial(Scripted, obs=0.5), True),
        (partial(Scripted, spaces.Box(0, 9, (2, 3)), obs=[[1], [2]]), True),
        (loose, False),
    ],
)
def test_results_are_the_originals(make, env_fn, share_memory):
    rollouts = []
    with closing(original.SubprocVectorEnv([env_fn] * 3, share_memory=share_memory)) as theirs:
        for envs in (make([env_fn] * 3, share_memory=share_memory), theirs):
            rollout = [envs.seed(3), envs.reset(seed=1)[1], envs.step(np.array([0, 1, 0]))]
            rollout += [envs.step([1, 0], [2, 0]), envs.step(np.array([1]), 1), envs.step([1], [-1])[:4]]
            rollout += [envs.reset(np.array([2, 1]))[1], envs.step(np.zeros(3, int))]
            rollouts.append([*rollout, len(envs), envs.action_space, envs.is_async, envs.waiting_id, envs.ready_id])
    assert_same(*rollouts)


def test_pettingzoos_turns_are_the_originals(make):
    rollouts = []
    with closing(original.SubprocVectorEnv([tic_tac_toe] * 2)) as theirs:
        for envs in (make([tic_tac_toe] * 2), theirs):
            rollouts.append([envs.reset(), *(envs.step([cell, 8 - cell]) for cell in (0, 3, 1, 4, 2))])
    assert_same(*rollouts)


def test_attributes_rendering_and_nested_actions(make):
    envs = make([lambda: gymnasium.Wrapper(Sampler(spaces.Discrete(2), spaces.Dict(a=spaces.Discrete(9))))] * 2)
    envs.reset()
    envs.step(Batch(a=np.array([4, 5])))
    envs.set_env_attr("note", 1, id=1)
    assert [getattr(env, "note", None) for env in envs.get_env_attr("unwrapped")] == [None, 1]
    assert (envs.get_env_attr("unwrapped", 1)[0].actions[0].a, envs.get_env_attr("honey")) == (5, [None] * 2)
    assert [frame.max() for frame in make(counters(2)).render()] == [0, 1]
    envs.close()
    with pytest.raises(AssertionError, match="after close"):
        envs.reset()


def test_observations_of_different_shapes_come_as_objects(make):
    envs = make([partial(Scripted, obs=np.ones(size)) for size in (1, 2)])
    envs.reset()
    assert_same(list(envs.step([0, 0])[0]), [np.ones(1), np.ones(2)])


def test_an_environments_own_seed_method_is_used_as_in_the_original(make):
    class Seeded(Scripted):
        def seed(self, seed):
            return [seed, "own"]

    with closing(original.SubprocVectorEnv([Seeded] * 2)) as theirs:
        assert make([Seeded] * 2).seed(5) == theirs.seed(5) == [[5, "own"], [6, "own"]]


class Leaning(Policy):
    """Tianshou 2.1's AsyncCollector needs a `state` in the result, with any vector environment."""

    def forward(self, batch, state=None, **_):
        return Batch(act=(batch.obs[:, 2] > 0.02).astype(int), state=batch.obs[:, :1].copy())


def collector(cls, envs):
    envs.seed(0)
    made = cls(Leaning(action_space=spaces.Discrete(2)), envs, VectorReplayBuffer(2000, 4))
    made.reset()
    return made


def test_a_collector_fills_the_same_buffer(make):
    buffers = []
    with closing(original.SubprocVectorEnv([CARTPOLE] * 4)) as theirs:
        for envs in (make([CARTPOLE] * 4), theirs):
            own = collector(Collector, envs)
            own.collect(n_step=400)
            assert own.collect(n_episode=7).n_collected_episodes == 7
            batch = own.buffer[:]
            buffers.append([batch.info.env_id, *(batch[key] for key in ("obs", "act", "rew", "done", "obs_next"))])
    assert_same(*buffers)


@pytest.mark.filterwarnings("ignore:Using async")
@pytest.mark.parametrize("options", [{"wait_num": 1}, {"wait_num": 3, "timeout": 1e-4}])
def test_an_async_collector_runs_and_its_steps_follow_one_another(make, options):
    own = collector(AsyncCollector, make([CARTPOLE] * 4, **options))
    assert own.collect(n_episode=10).n_collected_episodes >= 10
    indices = own.buffer.sample_indices(0)
    indices = indices[own.buffer.next(indices) != indices]
    assert_same(own.buffer.obs_next[indices], own.buffer.obs[own.buffer.next(indices)])
    assert own.collect(n_step=50, reset_before_collect=True).n_collected_steps >= 50


@pytest.mark.parametrize("options", [{"wait_num": 2}, {"timeout": 0.05}])
def test_a_slow_environment_is_left_waiting(options, tmp_path):
    gate = Gate(tmp_path)
    with closing(SubprocVectorEnv([*counters(2), *counters(1, traps={"step": gate})], **options)) as envs:
        envs.reset()
        finished = [info["env_id"] for info in envs.step([0, 0, 0])[4]]
        if len(finished) == 1:  # the timeout struck before the second
            finished += [info["env_id"] for info in envs.step(None)[4]]
        assert (sorted(finished), envs.waiting_id, envs.ready_id) == ([0, 1], [2], [0, 1])
        for refused in (partial(envs.step, [0], [2]), envs.reset, partial(envs.get_env_attr, "label")):
            with pytest.raises(AssertionError, match="environment 2 which is stepping"):
                refused()
        gate.open()
        assert envs.step(None)[4][0]["env_id"] == 2
        with pytest.raises(NoAsyncCallError, match="0 are pending"):
            envs.step(None)


@pytest.mark.parametrize(("ids", "timeout"), [(None, None), ([1, 0], None), (None, 60)])
def test_an_exception_arrives_as_itself_and_a_reset_recovers(make, ids, timeout):
    envs = make([*counters(1), *counters(1, traps={"step": fail})], timeout=timeout)
    envs.reset()
    with pytest.raises(KeyError, match="the simulator broke"):
        envs.step([0, 0], ids)
    envs.reset()
    assert envs.step([0, 0])[0][:, 1:3].tolist() == [[2, 1], [2, 1]]


@pytest.mark.filterwarnings("ignore:.*restart")
def test_a_restart_is_a_truncation(make):
    envs = make(counters(2), max_restarts=1)
    before = envs.reset()[0]
    envs.set_env_attr("note", "kept")
    envs.processes[1].kill()
    wait_until(partial(is_gone, envs.processes[1].pid))
    observations, _, _, truncations, infos = envs.step([0, 0])
    assert (truncations.tolist(), infos[1]) == ([False, True], {"restarted": True, "env_id": 1})
    assert_same(observations[1], before[1])
    assert envs.reset(1)[0][0, :3].tolist() == [1, 1, 0]
    assert envs.get_env_attr("note") == ["kept", "kept"]


@pytest.mark.parametrize("options", [{"wait_num": 3}, {"timeout": 0}])
def test_wrong_arguments_are_the_originals_errors(options):
    with pytest.raises(AssertionError, match=next(iter(options))):
        SubprocVectorEnv(counters(2), **options)


def test_it_runs_without_workers_under_tianshous_wrapper():
    envs = original.VectorEnvNormObs(SubprocVectorEnv([CARTPOLE] * 4, num_workers=0))
    assert collector(Collector, envs).collect(n_step=40).n_collected_steps == 40
    assert envs.obs_rms.count >= 44
