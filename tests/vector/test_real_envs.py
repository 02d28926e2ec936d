from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import SyncVectorEnv

from spacecodec.vector import AsyncVectorEnv, make_vec
from spacecodec.vector.base.specs import find_spec
from tests.envs import Counter
from tests.helpers import assert_same, assert_same_rollout, game


@pytest.mark.parametrize(
    ("env_id", "steps"),
    [
        ("CartPole-v1", 150),
        ("Blackjack-v1", 50),
        ("Taxi", 50),
        ("Hopper-v5", 100),
        game("ale_py:ALE/Pong-v5", 50),
        game("minigrid:MiniGrid-Fetch-5x5-N2-v0", 60),
        game("minigrid:BabyAI-GoToLocal-v0", 80),
    ],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_trajectories_equal_the_synchronous_ones(make_both, env_id, steps):
    env_fns = [partial(gymnasium.make, env_id)] * 3
    assert_same_rollout(make_both(env_fns), SyncVectorEnv(env_fns), steps)


def test_float64_actions_reach_a_float32_simulator_unrounded(make_both):
    env_fns = [partial(gymnasium.make, "Hopper-v5")] * 3
    envs, oracle = make_both(env_fns), SyncVectorEnv(env_fns)
    assert_same(envs.reset(seed=0), oracle.reset(seed=0))
    for actions in np.random.default_rng(0).uniform(-1, 1, (30, 3, 3)):
        assert_same(envs.step(actions), oracle.step(actions))


def without_times(result):
    for info in result[-1] if isinstance(result[-1], list) else [result[-1]]:
        info.get("episode", {}).pop("t", None)
    return result


@pytest.mark.needs("games")
def test_wrappers_inside():
    def make_env():
        env = wrappers.AtariPreprocessing(gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1))
        return wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(wrappers.FrameStackObservation(env, 4), 10))

    with AsyncVectorEnv([make_env] * 2) as envs:
        assert_same_rollout(envs, SyncVectorEnv([make_env] * 2), 25, without_times)


@pytest.mark.parametrize(
    "name", ["NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics", "DictInfoToList"]
)
def test_wrappers_outside(name):
    wrap = getattr(wrappers.vector, name)
    with make_vec("Hopper-v5", 3) as envs:
        assert_same_rollout(wrap(envs), wrap(gymnasium.make_vec("Hopper-v5", 3, "sync")), 60, without_times)


def test_episode_statistics_survive_a_partial_reset_of_another_environment():
    if gymnasium.__version__.startswith("1.1."):
        pytest.skip("this version of the wrapper removes the mask itself")
    with AsyncVectorEnv([Counter] * 2) as inner:
        envs = wrappers.vector.RecordEpisodeStatistics(inner)
        envs.reset()
        envs.step([1, 1])
        envs.reset(options={"reset_mask": np.array([True, False])})
        assert envs.episode_lengths.tolist() == [0, 1]


def test_make_vec_builds_what_gymnasium_does_and_its_spec_builds_it_again():
    options = {"wrappers": [wrappers.TimeAwareObservation], "vector_kwargs": {"copy": False}, "max_episode_steps": 7}
    theirs = gymnasium.make_vec("CartPole-v1", 2, "async", **options)
    with make_vec("CartPole-v1", 2, **options) as ours, make_vec(ours.spec) as again:
        assert ours.spec == again.spec == theirs.spec
        assert repr(ours) == repr(theirs)
        assert_same_rollout(again, theirs, 20)
    theirs.close()


@pytest.mark.parametrize("env_id", ["OnlyInTheParent-v0", game("minigrid:MiniGrid-Empty-5x5-v0")])
def test_make_vec_works_under_spawn(env_id, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("OnlyInTheParent-v0", lambda: Counter(), disable_env_checker=True)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with make_vec(env_id, 2, vector_kwargs={"context": "spawn"}) as envs:
        assert envs.reset()[0] in envs.observation_space


def test_gymnasium_still_has_the_private_function_that_finds_a_spec():
    assert find_spec("gymnasium.envs:CartPole-v1") == gymnasium.spec("CartPole-v1")
