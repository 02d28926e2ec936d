import sys
from collections import ChainMap, OrderedDict, defaultdict, deque, namedtuple
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import CapacityError, EncodeError, allocate, read, take, write, write_batch
from tests.envs import nested_space, ragged_space
from tests.helpers import concatenate, times
from tests.strategies import DTYPES, samples

GRID = np.arange(6, dtype=np.float32).reshape(2, 3)


def box(dtype, shape=()):
    return spaces.Box(0, 1, shape, np.dtype(dtype))


def written(space, value):
    buffer = allocate(space, 2, ragged_bytes=512)
    write(space, value, buffer, 1)
    return bytes(buffer)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "value",
    [
        GRID.tolist(),
        tuple(GRID),
        GRID.astype(np.float64),
        GRID.astype(np.uint8),
        GRID.astype(">f4"),
        GRID.astype(object),
        np.asfortranarray(GRID),
        np.repeat(GRID, 2, axis=1)[:, ::2],
        GRID[::-1].copy()[::-1],
        read_only(GRID),
        GRID[None, :, None],
        np.frombuffer(b"x" + GRID.tobytes(), np.float32, offset=1).reshape(2, 3),
        [[Fraction(0), Decimal(1), 2], [np.int8(3), 4.0, np.array(5)]],
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "i2", ">f8"])
def test_an_untidy_array_gives_the_same_bytes(value, dtype):
    assert written(box(dtype, (2, 3)), value) == written(box(dtype, (2, 3)), GRID.astype(dtype))


@pytest.mark.parametrize("value", [1, 1.0, True, np.True_, np.int8(1), np.float64(1), np.array(1), [1], [[1.0]]])
@pytest.mark.parametrize("dtype", DTYPES)
def test_an_untidy_scalar_gives_the_same_bytes(value, dtype):
    assert written(box(dtype), value) == written(box(dtype), np.ones((), dtype))


@pytest.mark.parametrize("mapping", [dict, OrderedDict, MappingProxyType, ChainMap])
@pytest.mark.parametrize("pair", [[1, 2], namedtuple("Pair", "x y")(1, 2), np.array([1, 2])])
def test_an_untidy_container_gives_the_same_bytes(mapping, pair):
    space = spaces.Dict(a=spaces.Discrete(9), b=spaces.Tuple([spaces.Discrete(9)] * 2))
    assert written(space, mapping({"extra": None, "b": pair, "a": 3})) == written(space, {"a": 3, "b": (1, 2)})


EDGES = [sign * 2**bits + step for sign in (1, -1) for bits in (0, 7, 8, 15, 31, 32, 53, 63, 64) for step in (-1, 0, 1)]


@settings(max_examples=times(1000))
@given(
    st.sampled_from([dtype for dtype in DTYPES if dtype.kind != "f"]),
    st.sampled_from(EDGES) | st.sampled_from(EDGES).map(float) | st.floats(),
    st.sampled_from([lambda x: x, np.array, lambda x: [x, 1.0], lambda x: [x, 0], lambda x: deque([x, 1.0])]),
)
def test_an_integer_dtype_takes_just_what_it_holds_exactly(dtype, number, wrap):
    value = wrap(number)
    space = box(dtype, np.shape(value))
    buffer = allocate(space, 1)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if low <= number <= high and number == int(number):
        write(space, value, buffer, 0)
        assert read(space, buffer).item(0) == number
    else:
        with pytest.raises(EncodeError, match="holds exactly"):
            write(space, value, buffer, 0)


@pytest.mark.parametrize("number", [0.1, 1 / 3, 2**70, -5, np.nan, np.inf, 1e-50])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_float_dtype_rounds_as_numpy_does_and_ignores_bounds(number, dtype):
    assert written(box(dtype), number) == written(box(dtype), np.array(number, dtype))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (box("u1"), 0.7, "uint8 holds exactly, got 0.7"),
        (box("u1", (2,)), np.array([1, 300]), "got 300"),
        (box("u1"), np.nan, "got nan"),
        (box("?"), 2, "got 2"),
        (box("i8"), np.longdouble(0.5), "holds exactly"),
        (box("f4"), None, "got None"),
        (box("f4", (2,)), [1.0, None], "got None"),
        (box("f4"), "1", "got '1'"),
        (box("f4"), 1j, "real numbers"),
        (box("f4"), np.timedelta64(1, "s"), "real numbers"),
        pytest.param(box("f8"), 10**5000, "float64", id="huge"),
        (box("f4", (2, 3)), GRID.T, r"expected shape \(2, 3\), got \(3, 2\)"),
        (box("f4", (2, 3)), GRID.ravel(), "expected shape"),
        (box("f4", (2, 3)), GRID[0], "expected shape"),
        (box("f4", (3,)), 1.0, "expected shape"),
        (box("f4", (2, 2)), [[1, 2], [3]], "an array of shape"),
        (spaces.Dict(a=box("f4")), defaultdict(float), r"\['a'\]: expected this key"),
        (spaces.Dict(a=box("f4")), [1.0], "a mapping"),
        (spaces.Tuple([box("f4")] * 2), (1, 2, 3), "expected 2 items, got 3"),
        (spaces.Tuple([spaces.Text(1)] * 2), "ab", "a tuple"),
        (spaces.Text(3), b"abc", "a str"),
        (spaces.Sequence(spaces.Text(3)), "abc", "a sequence"),
        (spaces.Sequence(spaces.Dict(a=box("u1"))), [{"a": 1}, {"a": -1}], r"\[1\]\['a'\]"),
        (spaces.Sequence(spaces.Tuple([box("u1")] * 2), stack=True), ([1], [1, 0]), "as in the other leaves"),
        (spaces.OneOf([box("u1")]), (1, 0), "an integer index below 1"),
        (spaces.OneOf([box("u1")]), (-1, 0), "an integer index below 1"),
        (spaces.Graph(box("f4"), None), ([1], [1], [[0, 0]]), "no edge space"),
        (spaces.Graph(box("f4"), box("f4")), ([1], [1], None), "a link for each"),
        (spaces.Graph(box("f4"), box("f4")), ([1], [1], [[0.5, 0]]), r"\['edge_links'\]"),
        (ragged_space()["custom"], (item for item in ()), "cannot be pickled"),
    ],
)
def test_a_misfit_is_refused_and_changes_nothing(space, value, message):
    outer = spaces.Tuple([spaces.Discrete(9), spaces.Text(3), space])
    buffer = allocate(outer, 1, ragged_bytes=512)
    before = bytes(buffer)
    with pytest.raises(EncodeError, match=rf"^\[2\].*{message}"):
        write(outer, (5, "new", value), buffer, 0)
    assert bytes(buffer) == before


def test_extended_precision_is_kept():
    space, third = box(np.longdouble), np.longdouble(1) / 3
    buffer = allocate(space, 1)
    write(space, third, buffer, 0)
    assert read(space, buffer, 0) == third


def test_an_error_has_the_path_and_says_what_to_do():
    space = nested_space()
    value = space.sample()
    value["arms"][1]["pose"] = np.zeros(6)
    with pytest.raises(EncodeError) as caught:
        write(space, value, allocate(space, 1), 0)
    assert str(caught.value).startswith("['arms'][1]['pose']: expected shape (7,), got (6,). Change")


@pytest.mark.parametrize(("key", "part"), [("text", ("a", 5)), ("text", ("a",)), ("text", "ab"), ("box", np.ones(2))])
def test_a_failed_batch_changes_nothing(key, part):
    space = ragged_space()
    buffer = allocate(space, 2, ragged_bytes=4096)
    before = bytes(buffer)
    with pytest.raises(EncodeError, match=key):
        write_batch(space, {**concatenate(space, samples(space, 2, 0)), key: part}, buffer)
    assert bytes(buffer) == before


def test_capacity_error_names_a_size_that_is_just_enough():
    space, value = spaces.Dict(a=spaces.Text(9)), {"a": "x" * 100}
    with pytest.raises(CapacityError, match=r"\['a'\].*needs 108 bytes.*ragged_bytes=108"):
        write(space, value, allocate(space, 1, ragged_bytes=107), 0)
    buffer = allocate(space, 2, ragged_bytes=108)
    write(space, value, buffer, 0)
    assert read(space, buffer) == {"a": (value["a"], "")}


@pytest.mark.parametrize("index", [-1, 2, 2**70])
def test_an_index_outside_the_buffer_is_an_index_error(index):
    space = spaces.Discrete(2)
    with pytest.raises(IndexError):
        write(space, 1, allocate(space, 2), index)
    with pytest.raises(IndexError):
        read(space, allocate(space, 2), index)


@pytest.mark.parametrize("dtype", [None, np.float64])
def test_no_python_code_runs_in_a_write_or_a_read(dtype):
    space = nested_space()
    value, buffer, calls = space.sample(), allocate(space, 2), []
    value["items"] = np.asarray(value["items"], dtype)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        write(space, value, buffer, 0)
        write_batch(space, read(space, buffer), buffer)
    finally:
        sys.setprofile(None)
    assert calls == []


@pytest.mark.parametrize("idx", [1, (1, 0), np.s_[::2], ([0, 1], np.array([[1], [0]], "i1")), np.eye(2, dtype=bool)])
def test_no_python_code_runs_for_an_index(idx):
    space, calls = nested_space(), []
    buffer = allocate(space, (2, 2))

    def use():
        write_batch(space, take(space, read(space, buffer), idx), buffer, idx)
        read(space, buffer, idx, keys=["items", ("arms", 0)])

    use()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        use()
    finally:
        sys.setprofile(None)
    assert calls == ["use"]
