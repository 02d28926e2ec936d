from contextlib import closing
from functools import partial
from multiprocessing import get_context

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from spacecodec.sb3 import SubprocVecEnv
from tests.envs import Counter, Sampler, counters
from tests.helpers import assert_same
from tests.systems import UNFORKED, kill_self

PARTS = {"image": spaces.Box(0, 255, (64, 64, 3), np.uint8), "n": spaces.Discrete(4)}


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "shared_memory": False}, {"num_workers": 0}], ids=str)
@pytest.mark.parametrize(
    "env_fn",
    [
        partial(gymnasium.make, "CartPole-v1", max_episode_steps=14),
        partial(gymnasium.make, "FrozenLake-v1"),
        partial(Sampler, spaces.Dict(PARTS), spaces.Dict(PARTS)),
        partial(Sampler, spaces.Tuple(PARTS.values()), spaces.Box(0, 1, (2,))),
    ],
    ids=["cartpole", "lake", "dict", "tuple"],
)
def test_results_equal_dummy_vec_envs(env_fn, options):
    def tidy(infos):
        return [
            {key: bool(value) if key == "TimeLimit.truncated" else value for key, value in i.items()} for i in infos
        ]

    oracle = DummyVecEnv([env_fn] * 3)
    with closing(SubprocVecEnv([env_fn] * 3, **options)) as envs:
        assert envs.seed(1) == oracle.seed(1)
        assert_same(envs.reset(), oracle.reset())
        envs.action_space.seed(0)
        for _ in range(60):
            actions = [envs.action_space.sample() for _ in range(3)]
            ours, theirs = envs.step(actions), oracle.step(actions)
            assert_same((*ours[:3], ours[3]), (*theirs[:3], tidy(theirs[3])))
            assert_same(envs.reset_infos, oracle.reset_infos)


@pytest.mark.parametrize("num_workers", [2, 0])
def test_attributes_methods_options_and_images(num_workers):
    with closing(SubprocVecEnv([lambda i=i: Monitor(Counter(i)) for i in range(3)], num_workers=num_workers)) as envs:
        envs.set_options([{"a": 1}, {}, {"b": 2}])
        envs.reset()
        assert envs.get_attr("last_options") == [{"a": 1}, None, {"b": 2}]
        envs.reset()
        assert envs.get_attr("last_options", 0) == [None]
        assert envs.get_attr("label", [-1, 0, 0]) == [2, 0, 0]
        envs.set_attr("note", [1, 2], indices=1)
        assert envs.get_attr("note") == [None, [1, 2], None]
        assert envs.env_method("echo", 5, indices=[1], key=6) == [(1, (5,), {"key": 6})]
        assert (envs.has_attr("echo"), envs.has_attr("missing")) == (True, False)
        assert envs.env_is_wrapped(Monitor) + envs.env_is_wrapped(EpisodicLifeEnv, 0) == [True, True, True, False]
        assert [image[0, 0, 0] for image in envs.get_images()] == [0, 1, 2]
        assert envs.render().shape == (8, 8, 3)
        assert [type(process) for process in envs.processes] == [get_context(UNFORKED).Process] * num_workers


def test_ppo_learns_the_same_weights():
    def weights(cls):
        with closing(make_vec_env("CartPole-v1", 4, seed=0, vec_env_cls=cls)) as envs:
            return PPO("MlpPolicy", envs, n_steps=128, n_epochs=2, seed=0).learn(2048).policy.state_dict()

    torch.set_num_threads(1)
    ours, theirs = weights(SubprocVecEnv), weights(DummyVecEnv)
    assert all(torch.equal(ours[name], theirs[name]) for name in theirs)


def test_monitors_error_under_a_life_loss_wrapper_arrives_as_itself():
    class LifeLoss(gymnasium.Wrapper):
        """Starts the next life with a step, without asking whether the game is over."""

        def reset(self, **options):
            return (self.env.step(0)[0], {}) if self.unwrapped.episode else self.env.reset(**options)

    with closing(SubprocVecEnv([lambda: LifeLoss(Monitor(Counter(length=1)))])) as envs:
        envs.reset()
        with pytest.raises(RuntimeError, match="needs reset"):
            envs.step(np.array([1]))


def test_a_restart_looks_like_a_time_limit():
    with closing(SubprocVecEnv(counters(2), max_restarts=1)) as envs:
        before = envs.reset()
        envs.env_method("arm", "step", kill_self, indices=1)
        with pytest.warns(RuntimeWarning, match="replaced"):
            _, _, dones, infos = envs.step(np.ones(2, int))
    assert dones.tolist() == [False, True]
    assert infos[1]["restarted"]
    assert infos[1]["TimeLimit.truncated"]
    assert_same(infos[1]["terminal_observation"], before[1])


def test_the_private_names_that_the_adapter_uses_are_still_there():
    envs, env = DummyVecEnv([Counter] * 2), Counter()
    envs.seed(3)
    envs.set_options({"a": 1})
    assert (envs._seeds, envs._options, envs._get_indices(1)) == ([3, 4], [{"a": 1}] * 2, [1])
    envs._reset_seeds()
    envs._reset_options()
    assert (envs._seeds, envs._options) == ([None] * 2, [{}] * 2)
    assert _patch_env(env) is env
