import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import Codec, LayoutError, allocate, flatten_batch, leaves, read, register, unflatten_batch, write_batch
from tests.envs import POINT_MAPPING, Point, PointSpace, nested_space
from tests.helpers import arrange, assert_same, times
from tests.strategies import all_spaces, containers, samples, seeds

SPACE = nested_space()


def filled(space, seed=0):
    buffer = allocate(space, (2, 3))
    write_batch(space, arrange(space, samples(space, 6, seed), np.arange(6).reshape(2, 3)), buffer)
    return buffer


def only(batch, paths):
    if () in paths:
        return batch
    keys = batch if isinstance(batch, dict) else range(len(batch))
    below = {key: [path[1:] for path in paths if path[0] == key] for key in keys}
    kept = {key: only(batch[key], rest) for key, rest in below.items() if rest}
    return kept if isinstance(batch, dict) else tuple(map(kept.get, keys))


@settings(max_examples=times(100))
@given(containers(all_spaces, 1), seeds, st.data())
def test_the_chosen_leaves_are_read_and_nested_as_in_the_space(space, seed, data):
    paths = data.draw(st.lists(st.sampled_from([leaf.path for leaf in leaves(space)]), min_size=1, unique=True))
    buffer = filled(space, seed)
    for idx in (None, 1, (1, 2), ([1, 0], [0, 2])):
        assert_same(read(space, buffer, idx, keys=paths), only(read(space, buffer, idx), paths))


@pytest.mark.parametrize("keys", ["items", ["items", ("arms", 1)], [["arms", 0, "pose"], "contacts"], ["arms"], [()]])
def test_keys_mean_what_they_mean_in_flatten_batch(keys):
    buffer = filled(SPACE)
    flat = flatten_batch(SPACE, read(SPACE, buffer), batch_dims=2, keys=keys)
    assert_same(Codec(SPACE).read(buffer, keys=keys), unflatten_batch(SPACE, flat, keys=keys))
    assert_same(read(SPACE, memoryview(buffer), keys=keys), unflatten_batch(SPACE, flat, keys=keys))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["legs"], "'legs'.*'arms', 'items', 'contacts'"),
        ([("arms", 0, "toe")], r"\['arms'\]\[0\].*'grip', 'pose'"),
        ([("items", 0)], r"\['items'\]: unknown key 0"),
        (["arms", ("arms", 0)], "twice"),
        ([], "nothing"),
    ],
)
def test_bad_keys_are_explained(keys, message):
    with pytest.raises(LayoutError, match=message):
        read(SPACE, allocate(SPACE, 1), keys=keys)


def test_what_is_left_out_is_not_decoded_and_what_is_chosen_is_a_view():
    class Counted(PointSpace):
        pass

    decoded = []
    register(Counted, **{**POINT_MAPPING, "decode": decoded.append})
    space = spaces.Dict(point=Counted(), n=spaces.Discrete(9))
    buffer = allocate(space, 2)
    chosen = read(space, buffer, keys="n")
    write_batch(space, {"point": [Point(0, 0)] * 2, "n": [3, 4]}, buffer)
    assert (chosen["n"].tolist(), read(space, buffer, 1, keys="n"), len(decoded)) == ([3, 4], {"n": 4}, 0)
    read(space, buffer, keys="point")
    assert len(decoded) == 2
