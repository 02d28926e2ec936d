"""What may enter the running statistics, and how they are frozen and used."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers.utils import RunningMeanStd

from spacecodec import EncodeError, take, wrappers
from tests.envs import Scripted, counters, nested_space
from tests.helpers import assert_same
from tests.wrappers.plays import in_process, ppo_stack, wanderers

BOX = spaces.Box(-np.inf, np.inf, (2,), np.float64)
BAD = pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e200])


def numbers(envs):
    return {key: value for key, value in envs.state_dict().items() if key[0].isdigit() or key[0] == "-"}


def scripted(space=BOX, **results):
    """Each result is a list with one value for each step."""
    env = Scripted(space, **{name: iter(values).__next__ for name, values in results.items()})
    env.first = gymnasium.wrappers.utils.create_zero_array(space)
    return env


@BAD
@pytest.mark.parametrize("own_class", [False, True])
def test_an_observation_that_is_not_finite_stays_out_of_the_statistics(bad, own_class):
    space, good = spaces.Dict(arm=BOX, goal=BOX), [{"arm": [i, 1], "goal": [2, i]} for i in range(3)]
    broken = [{"arm": [bad, 5], "goal": [3, 3]}] * 3
    envs = wrappers.NormalizeObservation(in_process([partial(scripted, space, obs=each) for each in (good, broken)]))
    alone = wrappers.NormalizeObservation(in_process([partial(scripted, space, obs=good)]))
    envs.reset(), alone.reset()
    envs.obs_rms["arm"], alone.obs_rms["arm"] = (
        (type("Own", (RunningMeanStd,), {}) if own_class else RunningMeanStd)(shape=(2,)) for _ in range(2)
    )
    with pytest.warns(RuntimeWarning, match=r"observation\['arm'\] of environments \[1\]") as caught:
        rows = [envs.step([0, 0])[0]["arm"][0] for _ in range(3)]
    assert len(caught) == 1
    assert_same(rows, [alone.step([0])[0]["arm"][0] for _ in range(3)])
    assert round(envs.obs_rms["goal"].count) == 8


@BAD
def test_such_a_reward_stays_out_of_the_statistics_and_the_return(bad):
    envs = wrappers.NormalizeReward(in_process([partial(scripted, reward=each) for each in ([1, 2, 3], [bad, bad, 4])]))
    alone = wrappers.NormalizeReward(in_process([partial(scripted, reward=[1, 2])]))
    envs.reset(), alone.reset()
    with pytest.warns(RuntimeWarning, match=r"reward of environments \[1\]") as caught:
        rewards = [envs.step([0, 0])[1][0] for _ in range(2)]
    assert len(caught) == 1
    assert rewards == [alone.step([0])[1][0] for _ in range(2)]
    assert np.isfinite(envs.step([0, 0])[1]).all()
    assert envs.accumulated_reward[1] == 4


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("part", "given", "loaded"), [("mean", [7, 1], [7, 0]), ("var", [7, 5], [7, 1]), ("count", 5, 1e-4)]
)
def test_a_state_loads_its_sound_elements_and_starts_the_others_afresh(bad, part, given, loaded):
    envs = wrappers.NormalizeObservation(in_process([scripted]))
    envs.reset()
    state, key = envs.state_dict(), f"1.obs_rms.{part}"
    broken = json.loads(json.dumps({**state, key: bad if part == "count" else [given[0], bad]}))
    with pytest.warns(RuntimeWarning, match=f"'{key}' has 1 NaN or infinite"):
        envs.load_state_dict(broken)
    assert envs.state_dict() == {**state, key: loaded}


@pytest.mark.parametrize(("mean", "count"), [([np.nan, 7], 1000), ([np.nan, np.nan], 1e-4)])
def test_what_starts_afresh_is_not_held_back_by_a_large_count(mean, count):
    envs = wrappers.NormalizeObservation(in_process([scripted]))
    with pytest.warns(RuntimeWarning, match="start afresh"):
        envs.load_state_dict({**envs.state_dict(), "1.obs_rms.mean": mean, "1.obs_rms.count": 1e9})
    assert envs.obs_rms.count == count


@pytest.mark.parametrize("name", ["update_running_mean", "_update_running_mean"])
@pytest.mark.parametrize("outermost", [wrappers.RecordEpisodeStatistics, type("Own", (wrappers.Wrapper,), {})])
def test_a_wrapper_without_statistics_freezes_all_beneath_it(name, outermost):
    theirs = gymnasium.wrappers.vector.NormalizeReward(in_process(wanderers(BOX)))
    envs = outermost(wrappers.NormalizeReward(wrappers.NormalizeObservation(theirs)))
    for updates in (False, True):
        setattr(envs, name, updates)
        before = numbers(envs)
        envs.reset(seed=0)
        envs.step(envs.action_space.sample())
        assert [value != before[key] for key, value in numbers(envs).items()] == [updates] * 9
        assert envs.update_running_mean is envs._update_running_mean is updates


@pytest.mark.parametrize("name", ["update_running_mean", "_update_running_mean"])
def test_a_wrapper_with_statistics_freezes_only_its_own(name):
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(in_process(wanderers(BOX))))
    setattr(envs, name, False)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    assert (envs.return_rms.count, round(envs.env.obs_rms.count)) == (1e-4, 8)


def test_with_no_statistics_beneath_it_is_an_error():
    envs = wrappers.RecordEpisodeStatistics(in_process(counters(1)))
    with pytest.raises(AttributeError, match="nor any wrapper beneath it has running statistics"):
        envs.update_running_mean = False
    assert not hasattr(envs, "update_running_mean")


def test_a_users_wrapper_may_keep_a_flag_of_that_name():
    class Own(wrappers.Wrapper):
        def __init__(self, env):
            super().__init__(env)
            self.update_running_mean = True

    inner = wrappers.NormalizeObservation(in_process(wanderers(BOX)))
    inner.update_running_mean = False
    own = Own(inner)
    assert (own.update_running_mean, inner.update_running_mean) == (True, False)
    wrappers.ClipReward(own, 0).update_running_mean = False
    assert not own.update_running_mean


@pytest.mark.parametrize("index", [0, np.s_[:], np.s_[:0], np.array([[0, 1, 2], [3, 2, 1]])])
def test_normalize_takes_any_leading_axes_and_changes_nothing(index):
    space = nested_space()
    envs = wrappers.NormalizeObservation(in_process(wanderers(space)), clip=1)
    normalized, before = envs.reset(seed=0)[0], envs.state_dict()
    result = envs.normalize(take(space, envs.unwrapped.observations, index))
    assert_same(result, take(envs.single_observation_space, normalized, index))
    assert envs.state_dict() == before


def test_normalize_refuses_another_shape():
    with pytest.raises(EncodeError, match=r"a shape that ends in \(2,\), got shape \(2, 3\)"):
        wrappers.NormalizeObservation(in_process([scripted])).normalize(np.zeros((2, 3)))


def test_normalizing_rewards_of_your_own_changes_nothing():
    envs = ppo_stack(in_process(wanderers(BOX, spaces.Box(-1, 1, (2,))))).env
    envs.reset(seed=0)
    rewards, before = envs.step(envs.action_space.sample())[1], envs.state_dict()
    assert_same(envs.normalize(np.ones((2, 3))), np.full((2, 3), 1 / np.sqrt(envs.return_rms.var + 1e-8)))
    assert rewards.any()
    assert envs.state_dict() == before
