import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings

from spacecodec import Codec, EncodeError, LayoutError, flatten_batch, unflatten_batch
from tests.envs import PointSpace, nested_space
from tests.helpers import assert_same, concatenate
from tests.strategies import flat_spaces, samples, seeds

SPACE = nested_space()
BATCH = concatenate(SPACE, samples(SPACE, 3, 0))


@settings(max_examples=200)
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
