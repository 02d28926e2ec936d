from functools import partial

import gymnasium
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces

from spacecodec import EncodeError, allocate, flatten_batch, read, take, unflatten_batch, write, write_batch
from spacecodec.vector import AsyncVectorEnv, make_vec
from spacecodec.wrappers import ClipAction, TransformReward
from tests.codec.test_values import GRID, box, written
from tests.envs import WIDE, Sampler, Scripted, counters
from tests.helpers import assert_same
from tests.systems import UNFORKED
from tests.wrappers.test_arguments import received
from tests.wrappers.test_state import stack, trained

TENSORS = {
    "torch": lambda: torch.tensor(GRID),
    "torch strided": lambda: torch.tensor(GRID.T.copy()).T,
    "torch with gradients": lambda: torch.tensor(GRID, requires_grad=True) * 1,
    "torch bfloat16": lambda: torch.tensor(GRID, dtype=torch.bfloat16),
    "list of torch": lambda: list(torch.tensor(GRID, requires_grad=True)),
    "jax": lambda: jnp.asarray(GRID),
    "jax integers": lambda: jnp.asarray(GRID.T, jnp.int8).T,
    "jax bfloat16": lambda: jnp.asarray(GRID, jnp.bfloat16),
}


@pytest.mark.parametrize("name", TENSORS)
@pytest.mark.parametrize("dtype", ["f4", "u1"])
def test_a_tensor_gives_the_same_bytes(name, dtype):
    assert written(box(dtype, (2, 3)), TENSORS[name]()) == written(box(dtype, (2, 3)), GRID.astype(dtype))


@pytest.mark.parametrize("make", [torch.tensor, jnp.asarray])
def test_tensors_follow_the_codecs_rules(make):
    space = spaces.Discrete(3)
    assert written(space, make(2)) == written(space, 2)
    assert unflatten_batch(space, make(flatten_batch(space, make([2, 0])))).tolist() == [2, 0]
    with pytest.raises(EncodeError, match=r"0\.5"):
        written(space, make(0.5))


@pytest.mark.parametrize("make", [torch.tensor, jnp.asarray, lambda rows: torch.tensor(rows).to(torch.int16)])
@pytest.mark.parametrize("rows", [[2, 0, 2], [1], [[1]], 1, [True, False, True]], ids=str)
def test_a_tensor_indexes_as_its_array_does(make, rows):
    space, batch, buffer = spaces.Discrete(99), np.arange(12).reshape(3, 4), allocate(spaces.Discrete(99), (3, 4))
    write_batch(space, batch, buffer)
    tensor = make(rows)
    array = np.asarray(tensor)
    for idx, clean in [(tensor, array), ((tensor, make(3)), (array, 3))]:
        assert_same(read(space, buffer, idx), batch[clean])
        assert_same(take(space, make(batch), idx), batch[clean])
    write_batch(space, np.zeros_like(batch[array]), buffer, tensor)
    write(space, 77, buffer, (make(0), make(1)))
    batch[array], batch[0, 1] = 0, 77
    assert_same(read(space, buffer), batch)


@pytest.mark.parametrize("make", [torch.tensor, jnp.asarray])
@pytest.mark.parametrize("rows", [[0, -1], -1, [0.0], 0.0], ids=str)
def test_a_tensor_that_is_no_index_is_refused(make, rows):
    space = spaces.Discrete(2)
    with pytest.raises(IndexError, match="out of range|made of integers"):
        read(space, allocate(space, 3), make(rows))


class Tensors(Scripted):
    def __init__(self, library):
        new = {"torch": torch.tensor, "jax": jnp.asarray}[library]
        info = {"a": new(1.5), "inner": {"b": new([True, False])}}
        super().__init__(obs=new([1.0, 2.0]), reward=new(3.0), terminated=new(True), truncated=new(False), info=info)
        self.first = new([0.0, 0.0])


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_an_environment_may_return_tensors_for_everything(library):
    with AsyncVectorEnv(
        [lambda: Tensors(library)] * 2, context="spawn", num_workers=1, autoreset_mode="SameStep"
    ) as envs:
        envs.reset()
        *result, infos = envs.step([0, 0])
    assert_same(result, [np.zeros((2, 2), "f4"), np.full(2, 3.0), np.ones(2, bool), np.zeros(2, bool)])
    assert_same(infos["final_obs"][1], np.array([1, 2], "f4"))
    assert_same(infos["final_info"]["a"], np.full(2, 1.5, "f4"))
    assert_same(infos["final_info"]["inner"]["b"], np.array([[True, False]] * 2))


@pytest.mark.parametrize("width", [5, WIDE])
@pytest.mark.parametrize("alias", [torch.from_numpy, jnp.asarray, lambda batch: jnp.asarray(batch.view(np.int32))])
def test_later_steps_do_not_change_a_tensor_made_from_a_batch(width, alias):
    with AsyncVectorEnv(counters(3, width=width), context=UNFORKED) as envs:
        envs.reset()
        tensors = [alias(envs.step([0, 0, 0])[0]) for _ in range(10)]
    assert [int(tensor[0, 4:].max()) for tensor in tensors] == list(range(1, 11))


def test_tensor_actions_arrive_as_tensors_and_a_shared_tensor_stays_shared():
    with AsyncVectorEnv(
        [lambda: Sampler(spaces.Discrete(2), box("f4", (3,)))] * 2, context=UNFORKED, num_workers=1
    ) as envs:
        envs.reset()
        envs.step(torch.tensor(GRID))
        assert torch.equal(torch.stack([kept[0] for kept in envs.get_attr("actions")]), torch.tensor(GRID))
        weights = torch.zeros(1).share_memory_()
        envs.set_attr("weights", weights)
        weights += 5
        assert [each.item() for each in envs.get_attr("weights")] == [5, 5]


def test_numpy_to_torch_gives_gymnasiums_results():
    wrap = gymnasium.wrappers.vector.NumpyToTorch
    with make_vec("Pendulum-v1", 2, vector_kwargs={"context": UNFORKED}) as inner:
        envs, oracle = wrap(inner), wrap(gymnasium.make_vec("Pendulum-v1", 2, "sync"))
        assert torch.equal(envs.reset(seed=0)[0], oracle.reset(seed=0)[0])
        for actions in torch.rand(10, 2, 1):
            assert all(map(torch.equal, envs.step(actions)[:4], oracle.step(actions)[:4]))


def test_a_wrappers_state_passes_torchs_safe_loading(tmp_path):
    saved, loaded = trained(), stack()
    torch.save({"envs": saved.state_dict()}, tmp_path / "model.pt")
    loaded.load_state_dict(torch.load(tmp_path / "model.pt", weights_only=True)["envs"])
    assert_same(loaded.state_dict(), saved.state_dict())


@pytest.mark.parametrize("tensor", [lambda rows: torch.tensor(rows, requires_grad=True), jnp.asarray])
def test_a_tensor_of_actions_is_clipped(tensor):
    assert_same(received(ClipAction, spaces.Box(-1, 1, (2,)), tensor([[0.0, 0], [-9, 0.5]])), np.float32([-1, 0.5]))


@pytest.mark.parametrize("tensor", [torch.tensor, jnp.asarray], ids=["torch", "jax"])
def test_tensors_serve_as_ids_and_seeds_but_a_mask_does_not(tensor):
    with AsyncVectorEnv(counters(2), num_workers=0) as envs:
        for mask in (tensor([False, True]), list(tensor([False, True]))):
            with pytest.raises(TypeError, match="For a mask"):
                envs.send_reset(mask)
        envs.send_reset(tensor([1, 0]), seed=tensor([5, 6]))
        envs.recv(env_ids=list(tensor([0, 1])))
        assert envs.get_attr("last_seed", env_ids=tensor([[0], [1]])) == (6, 5)


def test_without_workers_each_environment_gets_a_torch_generator_of_its_own():
    with AsyncVectorEnv(counters(2), num_workers=0) as envs:
        envs.set_attr("note", torch.Generator().manual_seed(0))
        assert len(set(envs.apply(lambda env: torch.rand(1, generator=env.note).item()))) == 1


@pytest.mark.parametrize("convert", [torch.as_tensor, jnp.asarray])
def test_an_autoresets_reward_stays_0_in_a_tensor(convert):
    envs = TransformReward(AsyncVectorEnv(counters(2, [1, 9]), num_workers=0), lambda rewards: convert(rewards) - 1)
    envs.reset()
    first, second = (envs.step([0, 0])[1] for _ in range(2))
    assert (type(second), first.tolist(), second.tolist()) == (type(first), [-1, -1], [0, -1])


@pytest.mark.parametrize("convert", [torch.as_tensor, jnp.asarray])
def test_one_action_in_a_tensor_does_not_pass_for_a_batch(convert):
    envs = AsyncVectorEnv([partial(Sampler, spaces.Discrete(2), spaces.Box(0, 1, (2,)))] * 2, num_workers=0)
    envs.reset()
    with pytest.raises(EncodeError, match="got one action"):
        envs.step(convert(np.zeros(2)))
    envs.step(convert(np.zeros((2, 2))))
