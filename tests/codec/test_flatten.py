import math

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings

from spacecodec import Codec, EncodeError, LayoutError, flatten_batch, unflatten_batch
from tests.envs import PointSpace, nested_space
from tests.helpers import arrange, assert_same, concatenate, times
from tests.strategies import flat_spaces, samples, seeds, shapes

SPACE = nested_space()
BATCH = concatenate(SPACE, samples(SPACE, 3, 0))


@settings(max_examples=times(200))
@given(flat_spaces, seeds)
def test_rows_equal_gymnasiums_and_unflatten_inverts(space, seed):
    values = samples(space, 3, seed)
    batch = concatenate(space, values)
    flat = flatten_batch(space, batch)
    assert_same(flat, np.stack([spaces.flatten(space, value) for value in values]))
    assert_same(unflatten_batch(space, flat), batch)
    codec = Codec(space)
    assert_same(codec.unflatten_batch(codec.flatten_batch(batch, one_hot=False), one_hot=False), batch)


def test_one_of_has_gymnasiums_flat_form():
    space = spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (3,))])
    values = samples(space, 6, 0)
    flat = flatten_batch(space, tuple(values))
    assert_same(flat, np.stack([spaces.flatten(space, value) for value in values]))
    assert_same(unflatten_batch(space, flat), tuple(values))
    grid = arrange(space, values, np.arange(6).reshape(3, 2))
    assert_same(flatten_batch(space, grid, batch_dims=2), flat.reshape(3, 2, -1))
    assert_same(unflatten_batch(space, flat.reshape(3, 2, -1)), grid)


def test_keys_pick_parts_in_the_order_given():
    options = {"keys": ["items", ("arms", 1, "pose")], "one_hot": False}
    flat = flatten_batch(SPACE, BATCH, **options)
    assert_same(flat, np.hstack([BATCH["items"], BATCH["arms"][1]["pose"]]))
    picked = unflatten_batch(SPACE, flat, **options)
    assert_same(picked, {"arms": (None, {"pose": BATCH["arms"][1]["pose"]}), "items": BATCH["items"]})
    assert_same(flatten_batch(SPACE, picked, **options), flat)


def test_a_key_wins_over_an_equal_path():
    space = spaces.Dict([("a", spaces.Dict(b=spaces.Box(0, 9, ()))), (("a", "b"), spaces.Box(0, 9, ()))])
    assert flatten_batch(space, {"a": {"b": [1]}, ("a", "b"): [2]}, keys=[("a", "b")]).tolist() == [[2]]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["legs"], "'legs'.*'arms', 'items', 'contacts'"),
        ([("arms", 0, "toe")], r"\['arms'\]\[0\].*'grip', 'pose'"),
        (["arms", ("arms", 0)], "twice"),
        ([], "nothing"),
    ],
)
def test_bad_keys_are_explained(keys, message):
    with pytest.raises(LayoutError, match=message):
        flatten_batch(SPACE, BATCH, keys=keys)


@pytest.mark.parametrize(
    "leaf", [spaces.Sequence(spaces.Discrete(2)), spaces.Graph(spaces.Discrete(2), None), PointSpace()]
)
def test_a_leaf_with_no_flat_form_is_named_and_can_be_left_out(leaf):
    space = spaces.Dict(bad=leaf, good=spaces.Discrete(2))
    with pytest.raises(LayoutError, match=r"\['bad'\].*no flat form"):
        flatten_batch(space, {})
    assert flatten_batch(space, {"good": [1]}, keys="good").tolist() == [[0, 1]]


@pytest.mark.parametrize("items", [[[4, 0]] * 3, [[0, -1]] * 3, [[0, 0]] * 2, [0.5, 0]])
def test_a_batch_that_does_not_fit_is_refused(items):
    with pytest.raises(EncodeError, match=r"\['items'\]"):
        flatten_batch(SPACE, {**BATCH, "items": items})


@pytest.mark.parametrize("flat", [[[0, 0]], [[1, 1]], [[1, 0, 0]], [1, 0]])
def test_what_is_not_a_flat_batch_is_refused(flat):
    with pytest.raises(EncodeError):
        unflatten_batch(spaces.Discrete(2), flat)


PAIR = spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 9, (2,), np.uint8)])


@pytest.mark.parametrize(
    ("space", "batch"),
    [
        (spaces.Tuple([spaces.Discrete(9)] * 2), [(1, 2), (3, 4), (5, 6)]),
        (PAIR, [(1, [300, 0])]),
        (PAIR, [(0, -1)]),
        (PAIR, [(-1, [0, 0])]),
        (spaces.Text(2), ["too long"]),
    ],
)
def test_no_part_of_a_batch_is_dropped_or_wrapped_around(space, batch):
    with pytest.raises(EncodeError):
        flatten_batch(space, batch)


@pytest.mark.parametrize(
    ("space", "flat"),
    [(spaces.Text(2), [[1.5, 0]]), (spaces.Text(2), [[-1, 0]]), (PAIR, [[7, 0, 0, 1]]), (PAIR[0], [[np.nan, 0, 0]])],
)
def test_an_index_that_means_nothing_is_refused(space, flat):
    with pytest.raises(EncodeError):
        unflatten_batch(space, flat)


def test_a_flat_form_registered_with_gymnasium_is_honoured():
    class Doubled(spaces.Dict):
        pass

    spaces.flatten.register(Doubled, lambda space, value: 2 * value["a"])
    spaces.unflatten.register(Doubled, lambda space, flat: {"a": flat / 2})
    space, batch = Doubled(a=spaces.Box(0, 9, (1,))), {"a": np.array([[1], [2]], np.float32)}
    assert flatten_batch(space, batch).tolist() == [[2], [4]]
    assert_same(unflatten_batch(space, [[2], [4]]), batch)
    assert flatten_batch(space, {"a": batch["a"][None]}, batch_dims=2).tolist() == [[[2], [4]]]
    assert_same(unflatten_batch(space, [[[2], [4]]]), {"a": batch["a"][None]})


@settings(max_examples=times(200))
@given(flat_spaces, shapes, seeds)
def test_any_number_of_leading_axes_is_kept(space, shape, seed):
    values = samples(space, math.prod(shape), seed)
    batch = arrange(space, values, np.arange(len(values)).reshape(shape))
    flat = flatten_batch(space, batch, batch_dims=len(shape))
    assert flat.shape[-1] == spaces.flatdim(space)
    assert flat.shape[:-1] == shape or 0 in shape  # an empty tuple hides the axes below it
    assert [row.tolist() for row in flat.reshape(-1, flat.shape[-1])] == [
        spaces.flatten(space, value).tolist() for value in values
    ]
    if shape:
        assert_same(unflatten_batch(space, flat.reshape(*shape, flat.shape[-1])), batch)


def test_the_count_of_leading_axes_decides_what_an_axis_of_length_one_is():
    codec, batch = Codec(spaces.Box(0, 1, (3,))), np.zeros((4, 1, 3))
    assert codec.flatten_batch(batch).shape == (4, 3)
    assert codec.flatten_batch(batch, batch_dims=2).shape == (4, 1, 3)


def test_an_array_shows_the_axes_that_an_empty_tuple_hides():
    space = spaces.Dict(a=spaces.Text(2), b=spaces.Discrete(2))
    assert flatten_batch(space, {"a": (), "b": np.zeros((0, 5))}, batch_dims=2).shape == (0, 5, 4)


@pytest.mark.parametrize(
    ("batch", "batch_dims", "error", "message"),
    [
        (([0, 1], ["a", "b"]), 2, EncodeError, r"\[0\].*2 leading axes"),
        (([[0, 1]], ["a", "b"]), 2, EncodeError, r"\[1\].*2 leading axes"),
        (([[0, 1]], [["a"], ["b"]]), 2, EncodeError, r"\[1\].*leading shape \(1, 2\)"),
        (([[0, 1]] * 2, [["a", "b"], ["a"]]), 2, EncodeError, r"\[1\].*2 values along axis 1"),
        (([[0, 2]], [["a", "b"]]), 2, EncodeError, r"\[0\].*one-hot, got 2.*row \(0, 1\)"),
        (([0], ["a"]), -1, ValueError, "batch_dims"),
        (([0], ["a"]), 99, ValueError, "batch_dims"),
        (([0], ["a"]), 1.5, TypeError, "integer"),
    ],
)
def test_a_batch_without_those_axes_is_refused(batch, batch_dims, error, message):
    with pytest.raises(error, match=message):
        flatten_batch(spaces.Tuple([spaces.Discrete(2), spaces.Text(2)]), batch, batch_dims=batch_dims)
