"""Each wrapper against Gymnasium's vector wrapper of its name, wherever that one runs."""

import inspect
from contextlib import closing
from copy import deepcopy

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as originals
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import wrappers
from tests import strategies
from tests.envs import nested_space
from tests.helpers import assert_same, times
from tests.strategies import seeds
from tests.wrappers.plays import (
    assert_close,
    assert_same_plays,
    in_process,
    modes,
    needs_current_gymnasium,
    play,
    wanderers,
)

pytestmark = needs_current_gymnasium

BOX = spaces.Box(-2, 3, (2,))
ARGUMENTS = {
    "RecordEpisodeStatistics": {"buffer_length": 5, "stats_key": "game"},
    "NormalizeObservation": {"epsilon": 0.01},
    "NormalizeReward": {"gamma": 0.9, "epsilon": 0.01},
    "ClipReward": {"min_reward": -1, "max_reward": 0.5},
    "ClipAction": {},
    "RescaleAction": {"min_action": 0, "max_action": 7},
    "FlattenObservation": {},
    "TransformObservation": {"func": lambda batch: batch[:, :1], "single_observation_space": spaces.Box(-2, 3, (1,))},
    "TransformAction": {"func": lambda batch: batch[:, :2], "single_action_space": spaces.Box(-2, 3, (3,))},
    "TransformReward": {"func": lambda rewards: 2 * rewards + np.sign(rewards)},
}


def both(name, make, **arguments):
    return [getattr(module, name)(env=make(), **arguments) for module in (wrappers, originals)]


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_arguments_and_attributes_are_gymnasiums(name):
    ours, theirs = both(name, lambda: in_process(wanderers(BOX, BOX)), **ARGUMENTS[name])
    own, original = (list(inspect.signature(type(envs)).parameters.values()) for envs in (ours, theirs))
    assert [each.name for each in own[: len(original)]] == [each.name for each in original]
    assert [each.default for each in own[1 : len(original)]] == [each.default for each in original[1:]]
    of_its_loop_over_rows = {"wrapper", "out", "same_out"}
    assert {name for name in dir(theirs) if not name.startswith("_")} - set(dir(ours)) <= of_its_loop_over_rows


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("cls", [SyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_results_are_the_same_over_gymnasiums_own_classes(name, cls):
    ours, theirs = both(name, lambda: cls(wanderers(BOX, BOX)), **ARGUMENTS[name])
    with ours, closing(theirs):
        assert_same_plays(ours, theirs, 0, assert_close, lock_step=True, masks=False)
    assert ours.unwrapped.closed


@settings(max_examples=times(40))
@given(modes, seeds)
def test_episode_statistics(mode, seed):
    name = "RecordEpisodeStatistics"
    ours, theirs = both(name, lambda: in_process(wanderers(BOX), autoreset_mode=mode), **ARGUMENTS[name])
    for pair in zip(play(ours, seed, lock_step=True), play(theirs, seed, lock_step=True), strict=True):
        assert_close(*pair, tolerance=0)
        for attribute in ("episode_returns", "episode_lengths", "prev_dones"):
            assert_same(getattr(ours, attribute), getattr(theirs, attribute))
    assert_same(
        [list(ours.return_queue), list(ours.length_queue)], [list(theirs.return_queue), list(theirs.length_queue)]
    )
    assert ours.episode_count == theirs.episode_count > 0
    assert len(ours.time_queue) == len(theirs.time_queue)


@settings(max_examples=times(60))
@given(strategies.arrays().filter(lambda space: space.dtype != np.float16), seeds, st.integers(2, 40))
def test_normalized_observations(space, seed, frozen_from):
    ours, theirs = both("NormalizeObservation", lambda: in_process(wanderers(space)), epsilon=0.01)
    assert (ours.observation_space, ours.single_observation_space) == (
        theirs.observation_space,
        theirs.single_observation_space,
    )
    plays = [play(envs, seed, lock_step=True, masks=False) for envs in (ours, theirs)]
    for number, pair in enumerate(zip(*plays, strict=True)):
        assert_close(*pair, tolerance=1e-4)
        ours.update_running_mean = theirs.update_running_mean = number < frozen_from
    assert_same_statistic(ours.obs_rms, theirs.obs_rms)


@settings(max_examples=times(40))
@given(modes, seeds, st.sampled_from([0, 0.9, 1]), st.integers(2, 40))
def test_normalized_rewards(mode, seed, gamma, frozen_from):
    ours, theirs = both("NormalizeReward", lambda: in_process(wanderers(BOX), autoreset_mode=mode), gamma=gamma)
    plays = [play(envs, seed, lock_step=True, masks=False) for envs in (ours, theirs)]
    for number, pair in enumerate(zip(*plays, strict=True)):
        assert_close(*pair)
        np.testing.assert_allclose(ours.accumulated_reward, theirs.accumulated_reward, 1e-5, 1e-5)
        ours.update_running_mean = theirs.update_running_mean = number < frozen_from
    assert_close(ours.normalize(3.0), theirs.normalize(3.0))
    assert_same_statistic(ours.return_rms, theirs.return_rms)


def assert_same_statistic(ours, theirs):
    assert type(ours) is type(theirs)
    assert ours.count == pytest.approx(theirs.count, 1e-12)
    for name in ("mean", "var"):
        assert np.shape(getattr(ours, name)) == np.shape(getattr(theirs, name))
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), 1e-4, 1e-4)


@settings(max_examples=times(40))
@given(strategies.flat_spaces | st.builds(nested_space), st.sampled_from(["NextStep", "Disabled"]), seeds)
def test_flat_observations(space, mode, seed):
    ours, theirs = both("FlattenObservation", lambda: in_process(wanderers(space), autoreset_mode=mode))
    assert_same_plays(ours, theirs, seed, lock_step=True, calls=15)


@pytest.mark.filterwarnings("ignore:.*precision lowered")
@pytest.mark.parametrize("given_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("name", "low", "high", "arguments"),
    [
        ("ClipAction", [-0.3, -np.inf], [0.7, 0.1], {}),
        ("ClipAction", [-np.inf] * 2, [np.inf] * 2, {}),
        ("RescaleAction", [-0.3, 1], [0.7, 9], {"min_action": -1, "max_action": np.array([1.0, 3.0])}),
        ("RescaleAction", [-1, -1], [1, 1], {"min_action": -1, "max_action": 1}),
        ("RescaleAction", [-np.inf, 1], [2, 3], {"min_action": np.array([-np.inf, 0]), "max_action": 1}),
    ],
)
def test_environments_get_the_same_actions_to_the_last_bit(name, low, high, arguments, dtype, given_dtype):
    box = spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
    actions = np.random.default_rng(0).normal(size=(4, 2)).astype(given_dtype)
    actions[0] = np.nan, np.inf
    results = []
    for envs in both(name, lambda: in_process(wanderers(BOX, box)), **arguments):
        envs.reset(seed=0)
        results.append((envs.single_action_space, envs.action_space, envs.step(actions.copy())))
    assert_same(*results)


@pytest.mark.parametrize("bounds", [(-1, 0.3), (None, 0.3), (0.1, None), (np.array(-1), np.float32(1))])
@pytest.mark.parametrize("mode", AutoresetMode)
def test_clipped_rewards(bounds, mode):
    envs = [
        module.ClipReward(in_process(wanderers(BOX), autoreset_mode=mode), *bounds) for module in (wrappers, originals)
    ]
    for ours, theirs in zip(*(play(each, 0, lock_step=True) for each in envs), strict=True):
        if theirs.rewards is not None:  # Gymnasium's clips the 0 of an autoreset too
            theirs.rewards[~envs[0].is_transition] = 0
        assert_same(ours, theirs)


@pytest.mark.parametrize("name", ["RecordEpisodeStatistics", "NormalizeObservation", "NormalizeReward", "ClipReward"])
def test_results_are_the_same_over_a_vector_environment_written_in_numpy(name):
    ours, theirs = both(name, lambda: gymnasium.make_vec("CartPole-v1", 4), **ARGUMENTS[name])
    assert_same_plays(ours, theirs, 0, lambda *pair: assert_close(*pair, 1e-4), lock_step=True, masks=False, calls=80)


def test_observations_called_directly_counts_its_rows_and_a_subclass_may_change_them_first():
    results = []
    for module in (wrappers, originals):

        class Squared(module.NormalizeObservation):
            def observations(self, observations):
                return super().observations(observations**2)

        envs = Squared(in_process(wanderers(BOX)))
        first = envs.reset(seed=0)[0]
        results.append(deepcopy((first, envs.observations(first[:3]), envs.obs_rms.count)))
    assert_close(*results)
