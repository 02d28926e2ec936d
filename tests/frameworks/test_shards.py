from functools import partial

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy

from spacecodec import wrappers
from spacecodec.sb3 import as_vec_env
from spacecodec.vector import AsyncVectorEnv, ConcatVectorEnv
from tests.helpers import assert_same, assert_same_rollout
from tests.shards.envs import SIZES, Clocks, clocks, synced
from tests.systems import UNFORKED

N = sum(SIZES)
SAME_STEP = AutoresetMode.SAME_STEP


class WithTensors(gymnasium.vector.VectorWrapper):
    def __init__(self, size, library):
        super().__init__(Clocks(size, infos={"count": np.arange(size, dtype=np.int32)}))
        self.convert = {"torch": torch.tensor, "jax": jnp.asarray, "numpy": np.asarray}[library]

    def reset(self, **arguments):
        return self.convert(self.env.reset(**arguments)[0]), {}

    def step(self, actions):
        *batches, infos = self.env.step(actions)
        return *map(self.convert, batches), {"count": self.convert(infos["count"])}


@pytest.mark.parametrize("library", ["torch", "jax"])
@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_shard_may_give_tensors(library, num_workers):
    ours, arrays = ([partial(WithTensors, size, name) for size in SIZES] for name in (library, "numpy"))
    with (
        ConcatVectorEnv(ours, num_workers=num_workers, context=UNFORKED) as envs,
        ConcatVectorEnv(arrays, num_workers=0) as oracle,
    ):
        assert_same_rollout(envs, oracle, 6)


def test_a_shard_gets_its_part_of_a_tensor_as_a_tensor():
    with ConcatVectorEnv(clocks(), num_workers=2) as envs:
        envs.reset()
        envs.step(torch.arange(N))
        for (kept,), rows in zip(envs.apply(getattr, "actions"), envs.shards, strict=True):
            assert torch.equal(kept, torch.tensor(rows))


def test_as_a_vec_env_it_equals_single_environments():
    env_fns = [partial(gymnasium.make, "CartPole-v1", max_episode_steps=4)] * N
    with (
        ConcatVectorEnv(synced(env_fns, autoreset_mode=SAME_STEP), num_workers=2) as envs,
        AsyncVectorEnv(env_fns, autoreset_mode=SAME_STEP, num_workers=0) as oracle,
    ):
        both = as_vec_env(envs), as_vec_env(oracle)
        for each in both:
            each.seed(1)
            each.set_attr("gravity", 5.0)
        assert_same(*[each.reset() for each in both])
        for _ in range(9):
            assert_same(*[each.step(np.arange(N) % 2) for each in both])
        assert both[0].get_attr("gravity", [4, 1]) == [5.0, 5.0]
        assert not both[0].has_attr("action_masks")


def test_ppo_trains_and_is_evaluated_on_a_batched_simulator():
    with wrappers.RecordEpisodeStatistics(ConcatVectorEnv(clocks(mode=SAME_STEP), num_workers=2)) as envs:
        model = PPO("MlpPolicy", as_vec_env(envs), n_steps=8, batch_size=16, n_epochs=1, seed=3).learn(48)
        assert envs.apply(getattr, "last_seed") == (3, 5, 6)
        assert model.get_env().get_attr("last_seed", [1, 2]) == [3, 5]
        returns, _ = evaluate_policy(model, model.get_env(), N, return_episode_rewards=True)
        assert sorted(returns) == [2, 2, 2, 3, 3, 4]
