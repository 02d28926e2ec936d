"""Rewards and flags that are not plain scalars."""

from functools import partial

import gymnasium
import numpy as np
import pytest

from spacecodec import EncodeError
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Objectives, Scripted
from tests.helpers import assert_same, assert_same_rollout
from tests.systems import QUICK, kill_self
from tests.vector.conftest import factory


@pytest.mark.parametrize("name", ["terminated", "truncated"])
@pytest.mark.parametrize(
    "flag", [(False, False), np.zeros(2, bool), [], {"a": False}, "False", [[0], [0, 0]]], ids=repr
)
def test_a_flag_that_is_not_one_value_is_refused_and_names_the_environment(name, flag):
    with AsyncVectorEnv([Scripted, partial(Scripted, **{name: flag})], context=QUICK) as envs:
        envs.reset()
        with pytest.raises(EncodeError, match=f"{name}.*one boolean.*environment 1"):
            envs.step([0, 0])


def test_a_flag_of_size_one_is_its_value():
    flags = [(False,), [0], np.zeros((1, 1)), None, 0.0, np.False_, (True,), np.ones(1, np.uint8), 2]
    with AsyncVectorEnv([partial(Scripted, terminated=flag) for flag in flags], num_workers=1) as envs:
        envs.reset()
        assert envs.step([0] * 9)[2].tolist() == [False] * 6 + [True] * 3


def test_vector_rewards_equal_gymnasiums(make_both):
    env_fns = [partial(Objectives, i, 2 + i) for i in range(3)]
    with factory(gymnasium.vector.AsyncVectorEnv, autoreset_mode="Disabled") as make_theirs:
        assert_same_rollout(make_both(env_fns, autoreset_mode="Disabled"), make_theirs(env_fns), 12)


@pytest.mark.parametrize(("mode", "second"), [("NextStep", [0, 0]), ("SameStep", [2, 0])])
def test_an_autoreset_row_is_zeros_and_the_infos_are_the_environments_own(make_both, mode, second):
    envs = make_both([partial(Objectives, 0, 1), partial(Objectives, 1)], autoreset_mode=mode)
    envs.reset()
    assert_same(envs.step([4, 6])[1], np.array([[2.0, 0], [3, 1]]))
    _, rewards, _, _, infos = envs.step([4, 6])
    assert_same(rewards, np.array([second, [3.0, 1]]))
    assert not any("reward" in key for key in [*infos, *infos.get("final_info", ())])
    envs.send([8], [1])
    assert_same(envs.recv().rewards, np.array([[4.0, 1]]))


@pytest.mark.filterwarnings("ignore:The worker of")
def test_a_restart_gives_a_row_of_zeros(make):
    envs = make([Objectives] * 2, max_restarts=1)
    envs.reset()
    envs.step([2, 2])
    envs.call_each("arm", [("step", kill_self)], env_ids=[1])
    assert [envs.step([2, 2])[1][1].tolist() for _ in range(3)] == [[0, 0], [0, 0], [1, 0]]


@pytest.mark.parametrize(("first", "later"), [([1, 2], [1, 2, 3]), ([1, 2], 1), (1, [1, 2]), ([1], [1, 2])])
def test_the_first_reward_fixes_the_shape_and_the_other_results_are_kept(make_both, first, later):
    envs = make_both([partial(Scripted, reward=first)] * 3)
    envs.reset()
    expected = envs.step([0, 0, 0])[1]
    envs.set_attr("results", {**envs.get_attr("results")[1], "reward": later}, env_ids=[1])
    with pytest.raises(EncodeError, match=r"reward.*as the first had.*environment 1"):
        envs.step([0, 0, 0])
    steps = envs.recv()
    assert_same((steps.env_ids, steps.rewards), (np.array([0, 2]), expected[:2]))
