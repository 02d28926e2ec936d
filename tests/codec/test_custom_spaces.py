import multiprocessing

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import utils

from spacecodec import EncodeError, allocate, nbytes, read, register, take, write, write_batch
from tests.envs import POINT_MAPPING, Point, PointSpace
from tests.helpers import arrange, assert_same, concatenate
from tests.strategies import samples


class MappedSpace(PointSpace):
    pass


class Columns(spaces.Box):
    """Its batch has a column, not a row, for each value."""


utils.batch_space.register(Columns, lambda space, n=1: Columns(0, 1, (*space.shape, n)))
utils.concatenate.register(Columns, lambda space, items, out: np.stack(items, axis=-1))
utils.iterate.register(Columns, lambda space, batch: iter(batch.T))


def test_an_undeclared_space_is_pickled_and_its_siblings_stay_views():
    space = spaces.Dict(point=PointSpace(), n=spaces.Discrete(9))
    buffer = allocate(space, 1)
    earlier = read(space, buffer)
    write(space, {"point": Point(1, 2), "n": 5}, buffer, 0)
    assert earlier["n"][0] == 5
    assert read(space, buffer)["point"] == (Point(1, 2),)


@pytest.mark.parametrize(
    "value",
    [
        None,
        2**70,
        [1, 2.5, "x", True, None, (np.float16(1), np.True_, np.complex64(2j), np.longdouble(3))],
        {"a": {1: np.arange(6).reshape(2, 3).T}, (1, 2): np.array(["text"])},
        np.arange(3, dtype=">i4"),
        np.zeros((0, 2)),
        [Point(1, 2), b"bytes"],
    ],
)
def test_any_value_of_a_custom_space_keeps_its_type(value):
    space = PointSpace()
    buffer = allocate(space, 1)
    write(space, value, buffer, 0)
    result = read(space, buffer, 0)
    if isinstance(value, np.ndarray) and not value.dtype.isnative:  # NumPy's own pickles make these native
        result = result.astype(value.dtype)
    assert_same(result, value)


def test_a_value_that_contains_itself_is_refused():
    value = {}
    value["self"] = value
    with pytest.raises(EncodeError, match="contains itself"):
        write(PointSpace(), value, allocate(PointSpace(), 1), 0)


def test_a_subclass_is_treated_as_its_base():
    class Pose(spaces.Box):
        pass

    buffer = allocate(Pose(0, 1, (2,)), 3)
    assert read(spaces.Box(0, 1, (2,)), buffer).shape == (3, 2)


def test_a_subclass_with_its_own_batching_has_that_honoured():
    space = spaces.Dict(a=Columns(0, 1, (2,)))
    values, buffer = samples(space, 3, 0), allocate(space, 3)
    write_batch(space, concatenate(space, values), buffer)
    assert read(space, buffer)["a"].shape == (2, 3)
    assert_same(read(space, buffer), concatenate(space, values))
    assert_same(read(space, buffer, 2), values[2])


def test_a_registered_space_takes_only_the_room_of_its_stand_in_and_reaches_a_spawned_child():
    register(MappedSpace, **POINT_MAPPING)
    space = spaces.Dict(point=MappedSpace())
    assert nbytes(space, 2) == 128
    buffer = allocate(space, 2)
    child = multiprocessing.get_context("spawn").Process(target=write, args=(space, {"point": Point(1, 2)}, buffer, 1))
    child.start()
    child.join()
    assert read(space, buffer) == {"point": (None, Point(1, 2))}
    with pytest.raises(EncodeError, match=r"\['point'\]: .*None"):
        write(space, {"point": Point(1, None)}, buffer, 0)


@pytest.mark.parametrize(
    ("space_type", "changes", "message"),
    [(PointSpace(), {}, "subclass"), (spaces.Box, {}, "Gymnasium's own"), (MappedSpace, {"encode": 1}, "callable")],
)
def test_a_bad_registration_is_refused(space_type, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        register(space_type, **{**POINT_MAPPING, **changes})


def test_a_registered_subclass_keeps_the_batch_of_its_base():
    class Quantized(spaces.Box):
        pass

    stand_in = spaces.Box(0, 4, (2,), np.uint8)
    register(Quantized, as_space=lambda _: stand_in, encode=lambda x: x * 4, decode=lambda x: x / np.float32(4))
    space, batch = Quantized(0, 1, (2,)), np.array([[0.25, 0.5], [0, 1]], np.float32)
    buffer = allocate(space, 2)
    write_batch(space, batch, buffer)
    assert_same(read(space, buffer), batch)


def test_a_registered_space_has_nested_tuples_for_its_axes():
    register(MappedSpace, **POINT_MAPPING)
    space, grid = MappedSpace(), np.arange(6).reshape(2, 3)
    values, buffer = samples(space, 6, 0), allocate(space, (2, 3))
    write_batch(space, arrange(space, values, grid), buffer)
    for idx in (..., 1, (1, 2), (..., 0), ([1, 0], [2, 2]), grid > 1):
        assert read(space, buffer, idx) == take(space, read(space, buffer), idx) == arrange(space, values, grid[idx])


def test_a_space_with_its_own_batching_has_that_for_the_last_axis():
    space = Columns(0, 1, (2,))
    values, buffer = samples(space, 6, 0), allocate(space, (2, 3))
    batch = concatenate(space, values[:3]), concatenate(space, values[3:])
    write_batch(space, batch, buffer)
    for idx, expected in [(None, batch), (1, batch[1]), ((1, 1), values[4]), ((..., 0), np.stack(values[::3], -1))]:
        assert_same(read(space, buffer, idx), expected)
        assert_same(take(space, batch, idx), expected)
    assert_same(take(space, batch[0], [2, 0]), batch[0][:, [2, 0]])
