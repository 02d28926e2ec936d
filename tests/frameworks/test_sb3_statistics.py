"""Stable-Baselines3's callbacks copy and save the statistics of our wrappers."""

from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, sync_envs_normalization

from spacecodec import wrappers
from spacecodec.sb3 import as_vec_env
from spacecodec.vector import make_vec
from tests.helpers import assert_same

STORED = Path(__file__).parent / "statistics-1.pkl"


def bare(env_id="Pendulum-v1"):
    options = {"num_workers": 0, "autoreset_mode": "SameStep"}
    return wrappers.RecordEpisodeStatistics(make_vec(env_id, 2, vector_kwargs=options, max_episode_steps=5))


def frozen():
    envs = wrappers.NormalizeObservation(bare())
    envs.update_running_mean = False
    return envs


def assert_same_statistic(one, other):
    assert_same((one.mean, one.var, one.count), (other.mean, other.var, other.count))


@pytest.mark.parametrize("algorithm", [partial(PPO, n_steps=8, batch_size=16), partial(SAC, learning_starts=8)])
def test_an_evaluation_gets_the_statistics_and_a_checkpoint_has_them(tmp_path, algorithm):
    training, evaluation = wrappers.NormalizeReward(wrappers.NormalizeObservation(bare())), frozen()
    callbacks = [
        EvalCallback(as_vec_env(evaluation), eval_freq=8, n_eval_episodes=2, verbose=0),
        CheckpointCallback(8, tmp_path, save_vecnormalize=True),
    ]
    algorithm("MlpPolicy", as_vec_env(training), seed=0).learn(16, callbacks)
    assert round(evaluation.obs_rms.count) == 18
    assert_same_statistic(evaluation.obs_rms, training.env.obs_rms)

    path = tmp_path / "rl_model_vecnormalize_16_steps.pkl"
    resumed, evaluation = wrappers.NormalizeReward(wrappers.NormalizeObservation(bare())), frozen()
    VecNormalize.load(path, as_vec_env(resumed))
    assert resumed.state_dict() == training.state_dict()
    loaded = VecNormalize.load(path, as_vec_env(evaluation))
    loaded.training = loaded.norm_reward = False
    assert loaded.reset().shape == (2, 3)
    assert_same_statistic(evaluation.obs_rms, training.env.obs_rms)


def test_a_replay_buffer_holds_what_the_algorithm_got_through_further_wrappers():
    class Shifted(VecFrameStack):
        def step_wait(self):
            observations, rewards, dones, infos = super().step_wait()
            seen.append((observations.copy(), rewards + 100))
            return *seen[-1], dones, infos

    seen, envs = [], as_vec_env(wrappers.NormalizeReward(wrappers.NormalizeObservation(bare())))
    model = SAC("MlpPolicy", Shifted(envs, 2), learning_starts=99).learn(8)
    stored = model.replay_buffer
    assert_same((stored.next_observations[:4], stored.rewards[:4]), tuple(map(np.stack, zip(*seen, strict=True))))
    assert_same(stored.observations[1:4], stored.next_observations[:3])
    assert stored.observations[0].any()
    drawn = stored.sample(4, model.get_vec_normalize_env())
    assert np.isin(drawn.next_observations.numpy(), stored.next_observations[:4]).all()
    assert np.isin(drawn.rewards.numpy(), stored.rewards[:4]).all()


def test_a_user_who_asks_it_to_normalise_is_sent_to_the_wrappers():
    envs = as_vec_env(frozen())
    for ask in (envs.get_original_obs, envs.get_original_reward, partial(envs.normalize_obs, envs.reset())):
        with pytest.raises(NotImplementedError, match="have a method `normalize`"):
            ask()


def test_a_nan_in_a_file_starts_afresh(tmp_path):
    ruined, envs = frozen(), frozen()
    ruined.obs_rms.mean[:] = 5, np.nan, 6
    as_vec_env(ruined).save(tmp_path / "file")
    with pytest.warns(RuntimeWarning, match="'observations.mean' has 1 NaN"):
        VecNormalize.load(tmp_path / "file", as_vec_env(envs))
    assert envs.obs_rms.mean.tolist() == [5, 0, 6]


def test_a_file_of_version_1_loads():
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(bare()))
    VecNormalize.load(STORED, as_vec_env(envs))
    assert (envs.env.obs_rms.mean.tolist(), envs.env.obs_rms.var.tolist()) == ([1, 2, 3], [4, 5, 6])
    assert (envs.env.obs_rms.count, envs.return_rms.mean, envs.return_rms.var, envs.return_rms.count) == (7, 8, 9, 10)


@pytest.mark.parametrize(
    ("make_envs", "error", "message"),
    [
        (lambda: as_vec_env(bare()), ValueError, "statistics of observations differ"),
        (lambda: as_vec_env(wrappers.NormalizeObservation(bare("CartPole-v1"))), ValueError, r"\(3,\).*\(4,\)"),
        (lambda: DummyVecEnv([partial(gymnasium.make, "Pendulum-v1")]), TypeError, "onto `as_vec_env`"),
    ],
)
def test_a_file_is_not_loaded_into_other_wrappers(make_envs, error, message):
    with pytest.raises(error, match=message):
        VecNormalize.load(STORED, make_envs())


def test_its_switches_reach_the_wrappers_or_refuse():
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(bare()))
    adapted = as_vec_env(envs)
    adapted.training = False
    assert (adapted.training, envs.update_running_mean, envs.env.update_running_mean) == (False, False, False)
    assert adapted.vector_env is envs
    with pytest.raises(ValueError, match="Build the wrappers without NormalizeReward"):
        adapted.norm_reward = False


def test_an_evaluation_may_use_the_original_class():
    training = as_vec_env(wrappers.NormalizeObservation(bare()))
    evaluation = VecNormalize(DummyVecEnv([partial(gymnasium.make, "Pendulum-v1")]), training=False)
    training.reset()
    sync_envs_normalization(training, evaluation)
    evaluation.reset()
    evaluation.step(np.zeros((1, 1)))
    assert_same_statistic(evaluation.obs_rms, training.vector_env.obs_rms)
