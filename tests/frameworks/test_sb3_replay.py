"""spacecodec.sb3.ReplayBuffer, with the original's buffers as its oracle."""

import pickle
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from spacecodec import replay, wrappers
from spacecodec.sb3 import ReplayBuffer, as_vec_env
from spacecodec.vector import make_vec
from tests.envs import Wanderer
from tests.helpers import assert_same

PLAIN, ARM = spaces.Box(-1, 1, (3,), np.float64), spaces.Box(-2, 2, (2,), np.float64)
DICT = spaces.Dict(state=PLAIN, stage=spaces.Discrete(3), image=spaces.Box(0, 255, (1, 36, 36), np.uint8))
OPTIONS = {"buffer_size": 41, "learning_starts": 50, "batch_size": 8, "seed": 0}


class Twinned(ReplayBuffer):
    """It fills one of the original's beside it."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        cls = buffers.DictReplayBuffer if isinstance(self.obs_shape, dict) else buffers.ReplayBuffer
        self.twin = (buffers.NStepReplayBuffer if self.n_steps > 1 else cls)(*arguments, **options)

    def add(self, *step):
        super().add(*step)
        self.twin.add(*step)


def rows_of(samples):
    """Each row as one vector, and the dtype and the shape of each part."""
    fields = [part for field in samples for part in (field.values() if isinstance(field, dict) else [field])]
    if samples.discounts is not None:
        fields[-1] = samples.discounts * (1 - samples.dones)
    parts = [part.numpy() for part in fields if part is not None]
    return np.unique(np.hstack([part.reshape(len(part), -1) for part in parts]), axis=0), [
        (part.dtype, part.shape) for part in parts
    ]


def assert_same_draws(ours, theirs, env=None):
    samples = ours.sample(1000, env), theirs.sample(1000, env)
    (our_rows, our_forms), (their_rows, their_forms) = map(rows_of, samples)
    assert (type(samples[0]), our_forms) == (type(samples[1]), their_forms)
    assert (ours.size(), ours.pos, ours.full) == (theirs.size(), theirs.pos, theirs.full)
    np.testing.assert_allclose(our_rows, their_rows, rtol=1e-5, atol=1e-6)


def trained(algorithm, space, normalizes=False, **options):
    envs = DummyVecEnv([partial(Wanderer, space, spaces.Discrete(3) if algorithm is DQN else ARM)] * 2)
    if normalizes:
        envs = VecNormalize(envs, clip_reward=0.5, norm_obs_keys=["state"] if space is DICT else None)
    policy = "MultiInputPolicy" if space is DICT else "MlpPolicy"
    return algorithm(policy, envs, replay_buffer_class=Twinned, replay_buffer_kwargs=options, **OPTIONS).learn(64)


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("space", [PLAIN, DICT], ids=["plain", "dict"])
@pytest.mark.parametrize("algorithm", [DQN, SAC, TD3])
def test_an_algorithm_trains_on_the_draws_that_the_original_gives(algorithm, space, normalizes):
    model = trained(algorithm, space, normalizes)
    model.learn(12)  # whose reset the buffer is not told of
    assert_same_draws(model.replay_buffer, model.replay_buffer.twin, model.get_vec_normalize_env())
    assert model._n_updates > 0


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("options", [{"n_steps": 3, "gamma": 0.9}, {"handle_timeout_termination": False}], ids=str)
def test_the_options_are_the_originals(options, normalizes):
    model = trained(SAC, PLAIN, normalizes, **options)
    assert_same_draws(model.replay_buffer, model.replay_buffer.twin, model.get_vec_normalize_env())


def test_an_observation_that_an_episode_goes_on_from_is_stored_once():
    buffer = ReplayBuffer(100, spaces.Box(0, 255, (10_000,), np.uint8), spaces.Discrete(2))
    for step in range(150):
        buffer.add(np.full((1, 10_000), step), np.full((1, 10_000), step + 1), np.array([0]), [0], [False], [{}])
    assert len(pickle.dumps(buffer)) == pytest.approx(101 * 10_000, rel=0.08)


def test_it_is_saved_and_loaded_with_a_model(tmp_path):
    model = DQN("MlpPolicy", "CartPole-v1", replay_buffer_class=ReplayBuffer, **OPTIONS).learn(64)
    model.save(tmp_path / "model")
    model.save_replay_buffer(tmp_path / "buffer")
    resumed = DQN.load(tmp_path / "model", gymnasium.make("CartPole-v1"))
    resumed.load_replay_buffer(tmp_path / "buffer")
    assert_same(*[[part.numpy() for part in each.replay_buffer.sample(50)[:5]] for each in (model, resumed)])
    assert resumed.learn(8, reset_num_timesteps=False).replay_buffer.pos == 72 % 41


def test_version_1_goes_on_loading():
    buffer = pickle.loads((Path(__file__).parent / "replay-1.pkl").read_bytes())
    batch = buffer.sample(50)
    rows = torch.hstack([batch.observations, batch.actions, batch.next_observations, batch.dones, batch.rewards])
    assert rows.unique(dim=0).tolist() == [[1, 1, 2, 0, 10], [2, 0, 3, 1, 20]]
    assert (buffer.pos, buffer.full) == (1, True)


def test_it_stores_what_our_wrappers_gave_the_algorithm():
    bare = make_vec("Pendulum-v1", 2, vector_kwargs={"autoreset_mode": "SameStep", "num_workers": 0})
    with wrappers.NormalizeReward(wrappers.NormalizeObservation(bare)) as envs:
        options = {**OPTIONS, "replay_buffer_kwargs": {"n_steps": 2, "gamma": 0.99}}
        model = TD3("MlpPolicy", as_vec_env(envs), replay_buffer_class=Twinned, **options).learn(64)
        assert_same_draws(model.replay_buffer, model.replay_buffer.twin, model.get_vec_normalize_env())


def test_what_it_cannot_honour_is_refused():
    make = partial(ReplayBuffer, 10, PLAIN, ARM)
    with pytest.raises(ValueError, match="Leave out `optimize_memory_usage`"):
        make(optimize_memory_usage=True)
    with pytest.raises(ValueError, match="needs a `gamma`"):
        make(n_steps=3)
    with pytest.raises(ValueError, match=r"RAM has room .* Lower the `buffer_size`\.$"):
        ReplayBuffer(10**9, spaces.Box(0, 255, (999, 999), np.uint8), ARM)
    with pytest.raises(AttributeError, match="no `next_observations`: each observation is stored once"):
        make().next_observations  # noqa: B018
    with pytest.raises(NotImplementedError, match="Use `sample`"):
        make()._get_samples(np.arange(2))


def test_tensors_go_in_and_come_out_without_a_copy():
    buffer = replay.ReplayBuffer(spaces.Box(0, 1, (500,)), ARM, 9, 2, extras={"log_prob": spaces.Box(-9, 0, ())})
    buffer.start(torch.zeros(2, 500))
    log_probs = torch.zeros(2, requires_grad=True) - 1
    buffer.add(torch.ones(2, 2), torch.ones(2), torch.ones(2, 500), *torch.zeros(2, 2), extras={"log_prob": log_probs})
    batch = buffer.sample(torch.tensor(4))
    buffer.set_priorities(torch.from_numpy(batch.ids), torch.ones(4, 1, requires_grad=True) * 2)
    kept = torch.from_numpy(batch.next_observations)
    assert (kept.data_ptr(), batch.extras["log_prob"].tolist()) == (batch.next_observations.ctypes.data, [-1] * 4)
    del batch
    assert not buffer.sample(4).observations.any()
    assert kept.all()
