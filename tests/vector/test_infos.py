from collections import OrderedDict
from functools import partial

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import WorkerError
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Point, Scripted
from tests.helpers import assert_same, times
from tests.systems import QUICK


def objects(*values):
    array = np.empty(len(values), object)
    for i, value in enumerate(values):
        array[i] = value
    return array


@pytest.fixture(scope="module", params=[(True, 2), (False, 2), (True, 0)], ids=["shared", "pipes", "in-process"])
def batch(request):
    """Has three environments return the infos given."""
    shared_memory, num_workers = request.param
    with AsyncVectorEnv([Scripted] * 3, shared_memory, num_workers=num_workers) as envs:
        results = envs.get_attr("results")[0]

        def batch(*infos):
            envs.reset()
            envs.set_attr("results", [{**results, "info": info} for info in infos])
            return envs.step([0, 0, 0])[4]

        yield batch


FIELDS = {
    "int": st.integers(-(2**63), 2**63 - 1),
    "float": st.floats(),
    "bool": st.booleans(),
    "np_bool": st.booleans().map(np.bool_),
    "half": st.floats(width=16).map(np.float16),
    "text": st.text(),
    "none": st.none(),
    "list": st.lists(st.integers()),
    "array": st.integers(0, 9).map(lambda x: np.full((2, 3), x, np.uint8).T),
    "scalar_array": st.integers(0, 9).map(np.array),
    "names": st.just(np.array(["ab", "c"])),
    "point": st.just(Point(1, 2)),
    "final_obs": st.just(np.ones(2)) | st.just({"a": 1}),
    3: st.integers(0, 9),
}
flat_infos = st.fixed_dictionaries({}, optional=FIELDS)
infos = st.fixed_dictionaries({}, optional={**FIELDS, "inner": flat_infos | flat_infos.map(OrderedDict)})


@settings(max_examples=times(150))
@given(st.tuples(infos, infos, infos))
def test_infos_of_steady_types_are_batched_as_gymnasium_does(batch, infos):
    oracle, expected = gymnasium.vector.VectorEnv(), {}
    oracle.num_envs = 3
    for i, info in enumerate(infos):
        expected = oracle._add_info(expected, info, i)
    assert_same(batch(*infos), expected)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0, 0.25), np.array([0, 0.25, 0])),
        ((True, 2), np.array([1, 2, 0])),
        ((True, np.False_), np.array([True, False, False])),
        ((np.float32(0.5), 0.1), np.array([0.5, 0.1, 0])),
        ((np.uint8(1), -300), np.array([1, -300, 0])),
        ((np.arange(2), np.array([0.5, 1])), np.array([[0, 1], [0.5, 1], [0, 0]])),
        ((np.array(["a"]), np.array(["abc"])), np.array([["a"], ["abc"], [""]])),
        ((1.0, None), objects(1.0, None, None)),
        ((1, "2"), objects(1, "2", None)),
        ((1, 2**70), objects(1, 2**70, None)),
        ((2**70, 2**71), objects(2**70, 2**71, None)),
        ((0.5, 2**53 + 1), objects(0.5, 2**53 + 1, None)),
        ((-1, 2**64 - 1), objects(-1, 2**64 - 1, None)),
        ((np.ones(2), np.ones(3)), objects(np.ones(2), np.ones(3), None)),
        ((np.ones(2), 1.0), objects(np.ones(2), 1.0, None)),
        (({"a": 1}, 2), objects({"a": 1}, 2, None)),
    ],
)
def test_mixed_infos_lose_nothing(batch, values, expected):
    assert_same(batch({"x": values[0]}, {"x": values[1]}, {}), {"x": expected, "_x": np.array([True, True, False])})


def test_a_key_that_is_named_like_a_mask_keeps_its_values(batch):
    assert batch(*[{"_x": 5, "x": 1}] * 3)["_x"].tolist() == [5, 5, 5]


def test_fifty_megabytes_arrive(batch):
    blob = np.random.default_rng(0).integers(256, size=50 << 20, dtype=np.uint8)
    result = batch({"a": blob}, {"b": 1}, {"a": blob[::-1]})
    assert np.array_equal(result["a"][0], blob)
    assert np.array_equal(result["a"][2], blob[::-1])


def test_an_info_that_is_not_a_dict_is_explained(batch):
    with pytest.raises(TypeError, match="must be a dict.*None"):
        batch({}, None, {})


@pytest.mark.parametrize("reward", [2, np.float32(2), np.int8(2), np.array(2.0), np.array([2]), [2.0]])
def test_a_reward_and_flags_are_taken_as_numbers(reward):
    with AsyncVectorEnv([partial(Scripted, reward=reward, terminated=np.array([True]), truncated=0)]) as envs:
        envs.reset()
        assert_same(envs.step([0])[1:4], (np.array([2.0]), np.array([True]), np.array([False])))


@pytest.mark.parametrize("reward", [None, "2", np.ones(0), 1j, [1, None]])
def test_a_reward_that_is_not_numbers_is_refused(reward):
    with AsyncVectorEnv([partial(Scripted, reward=reward)]) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="reward"):
            envs.step([0])


@pytest.mark.skipif(np.__version__ < "2", reason="it needs a dtype of NumPy 2's kind")
def test_an_array_whose_dtype_has_no_type_number_is_not_taken_for_numbers():
    def info():
        return {"x": np.ones(2).view(np._core._multiarray_umath._get_sfloat_dtype()(2.0))}

    assert info()["x"].dtype.num == -1
    with AsyncVectorEnv([partial(Scripted, info=info)], context=QUICK) as envs:
        envs.reset()
        with pytest.raises(WorkerError, match=r"\['x'\].*cannot be (pickled|rebuilt)"):
            envs.step([0])
