"""What is particular to a batch that is in no buffer. test_indexing.py compares `take` with NumPy."""

import numpy as np
import pytest
from gymnasium import spaces

from spacecodec import Codec, EncodeError, allocate, read, take, write_batch
from tests.envs import PointSpace
from tests.helpers import arrange, assert_same
from tests.strategies import samples

BOX, NUMBER = spaces.Box(0, 99, (2,)), spaces.Discrete(99)
GRID = np.arange(24, dtype=np.float32).reshape(3, 4, 2)
INDICES = [1, (1, 2), np.s_[::-1, 1:], (..., 0), [2, 0], ([0, 1], ..., [3, 3]), np.eye(3, 4, dtype=bool), (None, 0)]


@pytest.mark.parametrize("idx", INDICES, ids=lambda _: "")
@pytest.mark.parametrize(
    "untidy",
    [np.asfortranarray, np.ndarray.tolist, lambda x: x.astype("f8"), lambda x: x.astype(">f4"), lambda x: x[..., None]],
)
def test_an_untidy_batch_gives_what_its_clean_form_gives(untidy, idx):
    assert_same(take(BOX, untidy(GRID), idx), take(BOX, GRID, idx))


def test_a_view_of_a_strided_or_read_only_batch_is_just_that():
    batch = GRID.copy()[::-1, ::2]
    batch.flags.writeable = False
    view = Codec(BOX).take(batch, np.s_[1:])
    assert np.shares_memory(view, batch)
    assert not view.flags.writeable


def test_axes_of_length_one_are_forgiven_where_another_leaf_shows_the_shape():
    space = spaces.Dict(a=NUMBER, b=spaces.Box(0, 9, (1,)), c=spaces.Text(1))
    picked = take(space, {"a": [[4], [5], [6]], "b": [1, 2, 3], "c": ["x", "y", "z"]}, [2, 0])
    assert_same(picked, {"a": np.array([6, 4]), "b": np.array([[3], [1]], "f4"), "c": ("z", "x")})


def test_no_finished_environment_gives_an_empty_batch():
    space = spaces.Dict(a=BOX, b=spaces.Text(1))
    assert_same(take(space, {"a": GRID[0], "b": tuple("abcd")}, np.zeros(4, bool)), {"a": GRID[0, :0], "b": ()})
    assert_same(take(space, {"a": [], "b": []}, []), {"a": GRID[0, :0], "b": ()})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"a": GRID[0], "b": [1, 2, 3], "c": tuple("abcd")}, r"\['b'\]: expected shape \(4,\), got \(3,\)"),
        ({"a": GRID[0], "b": [1, 2, 3, 4], "c": tuple("abc")}, r"\['c'\]: expected a batch of 4 values, got 3"),
        ({"a": GRID[0].T, "b": [1, 2], "c": tuple("ab")}, r"\['a'\]: expected a batch of values of shape \(2,\)"),
        ({"a": GRID[0], "b": [0.5] * 4, "c": tuple("abcd")}, r"\['b'\]: .*got 0.5"),
        ({"a": GRID[0]}, r"\['b'\]: expected this key"),
    ],
)
def test_a_batch_that_does_not_fit_its_space_is_refused(batch, message):
    with pytest.raises(EncodeError, match=message):
        take(spaces.Dict(a=BOX, b=NUMBER, c=spaces.Text(1)), batch, [0])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Text(3),
        spaces.Sequence(NUMBER),
        spaces.Sequence(spaces.Tuple([NUMBER, BOX])),
        spaces.Sequence(BOX, stack=True),
        spaces.OneOf([NUMBER, BOX]),
        spaces.Graph(BOX, None),
        PointSpace(),
    ],
)
def test_without_an_array_leaf_the_tuples_show_the_axes(space):
    values, grid = samples(space, 6, 0), np.arange(6).reshape(2, 3)
    batch = arrange(space, values, grid)
    assert_same(take(space, batch, (..., 1)), arrange(space, values, grid[..., 1]))
    with pytest.raises(IndexError, match="too many"):
        take(space, batch, (0, 0, 0))


def test_empty_sequences_and_tuples_that_are_values_are_picked_whole():
    assert take(spaces.Sequence(NUMBER), (((), ()), ((), (5,))), (..., 1)) == ((), (5,))
    assert take(spaces.Sequence(NUMBER), (((), ()),) * 3, (..., 1)) == ((),) * 3
    assert take(PointSpace(), ((1, 2), [3], (4,)), [1, 0]) == ([3], (1, 2))
    assert take(spaces.Text(1), np.array([["a", "b"]]), (0, 1)) == "b"


@pytest.mark.parametrize(
    ("space", "batch"),
    [
        (spaces.Sequence(NUMBER), [[np.array([1]), np.array([2])], [np.array([3]), np.array([4])]]),
        (spaces.Sequence(spaces.Box(0, 9, (1,))), [[(np.ones(1),), (np.zeros(1),)]] * 2),
        (spaces.Sequence(BOX), [[[[1, 2]], [[3, 4]]], [[[5, 6]], [[7, 8]]]]),
        (spaces.Sequence(NUMBER, stack=True), (([1, 2], [3, 4]), ([5, 6], [7, 8]))),
        (spaces.Sequence(spaces.Text(1), stack=True), ((("a", "b"), ("c", "d")),) * 2),
        (spaces.Graph(NUMBER, None), [[([1], None, None), ([2], None, None)]] * 2),
    ],
)
@pytest.mark.parametrize("idx", [(..., 1), (1, 0), [1], ...], ids=str)
def test_untidy_ragged_values_give_what_a_buffer_gives(space, batch, idx):
    buffer = allocate(space, (2, 2))
    write_batch(space, batch, buffer)
    assert_same(take(space, batch, idx), read(space, buffer, idx))


def test_a_ragged_value_that_does_not_fit_is_refused():
    with pytest.raises(EncodeError, match="a str, got None"):
        take(spaces.Text(1), ("a", None), [1])


def test_an_empty_axis_or_one_of_length_one_is_there_if_the_index_needs_it():
    assert take(spaces.Text(1), (), np.s_[:, :1]) == ()
    space = spaces.Tuple([spaces.Box(0, 9, (1,)), BOX])
    assert_same(take(space, ([[1], [2]], GRID[:2, :1]), (1, 0)), (np.array([2], "f4"), GRID[1, 0]))


def test_a_space_that_has_changed_is_compiled_again():
    space, batch = spaces.Dict(a=spaces.Dict(b=spaces.Discrete(9))), {"a": {"b": [1], "c": [2]}}
    assert_same(take(space, batch, 0), {"a": {"b": np.int64(1)}})
    space["a"]["c"] = NUMBER
    assert_same(take(space, batch, 0), {"a": {"b": np.int64(1), "c": np.int64(2)}})
    space["a"]["b"].dtype = np.dtype(np.int8)
    assert_same(take(space, batch, 0), {"a": {"b": np.int8(1), "c": np.int64(2)}})
