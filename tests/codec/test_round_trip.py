import pickle

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st

import spacecodec
from spacecodec import Codec, allocate, read, write, write_batch
from tests.envs import nested_space, ragged_space
from tests.helpers import assert_same, concatenate, times
from tests.strategies import all_spaces, fixed_spaces, samples, seeds


@settings(max_examples=times(300))
@given(fixed_spaces | all_spaces, st.integers(1, 4), seeds)
def test_write_then_read_equals_concatenate(space, n, seed):
    values, buffer = samples(space, n, seed), allocate(space, n)
    for i, value in enumerate(values):
        write(space, value, buffer, i)
    assert_same(read(space, buffer), concatenate(space, values))
    assert_same(read(space, buffer, copy=True), concatenate(space, values))


@settings(max_examples=times(200))
@given(fixed_spaces | all_spaces, st.integers(1, 4), seeds)
def test_write_batch_then_each_slot_is_typed_as_a_sample(space, n, seed):
    values, codec = samples(space, n, seed), Codec(space)
    buffer = codec.allocate(n)
    codec.write_batch(concatenate(space, values), buffer)
    assert_same([codec.read(buffer, i) for i in range(n)], values)
    assert_same([codec.read(buffer, i, copy=True) for i in range(n)], values)


def test_a_batch_is_in_the_batched_space():
    space = nested_space()
    buffer = allocate(space, 3)
    write_batch(space, concatenate(space, samples(space, 3, 0)), buffer)
    assert read(space, buffer) in batch_space(space, 3)


def test_views_show_later_writes_and_copies_do_not():
    space = spaces.Dict(x=spaces.Box(0, 9, (2,)))
    buffer = allocate(space, 2)
    batch, slot = read(space, buffer), read(space, buffer, 1)
    copies = read(space, buffer, copy=True), read(space, buffer, 1, copy=True)
    write(space, {"x": [1, 2]}, buffer, 1)
    assert batch["x"][1].tolist() == slot["x"].tolist() == [1, 2]
    assert not any(each["x"].any() for each in copies)
    slot["x"][0] = 7
    assert batch["x"][1, 0] == 7


def test_leaves_are_contiguous_blocks_on_cache_lines():
    space = spaces.Tuple([spaces.MultiBinary(3), spaces.Box(0, 1, (5,)), spaces.Discrete(2)])
    buffer = allocate(space, 3)
    start = np.frombuffer(buffer, np.uint8).ctypes.data
    assert [leaf.ctypes.data - start for leaf in read(space, buffer)] == [64, 128, 192]
    assert buffer.nbytes == len(memoryview(buffer)) == spacecodec.nbytes(space, 3) == 256
    assert buffer.n == 3


@pytest.mark.parametrize("text", ["", "\0", "a\0b", "語😀", "\ud800", "\ud83d\ude00", "longer than max_length"])
def test_text_keeps_any_characters(text):
    space = spaces.Text(3)
    buffer = allocate(space, 1)
    write(space, text, buffer, 0)
    assert read(space, buffer) == (text,)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("edges", [0, 2])
def test_edge_links_keep_their_dtype(dtype, edges):
    space = spaces.Graph(spaces.Discrete(3), spaces.Discrete(3))
    graph = spaces.GraphInstance(np.arange(2), np.arange(edges), np.ones((edges, 2), dtype))
    buffer = allocate(space, 1)
    write(space, graph, buffer, 0)
    assert_same(read(space, buffer, 0), graph)


def test_an_empty_stack_keeps_its_shape():
    space = spaces.Sequence(spaces.Box(0, 1, (3,)), stack=True)
    buffer = allocate(space, 1)
    write(space, [], buffer, 0)
    assert_same(read(space, buffer, 0), np.zeros((0, 3), np.float32))


def test_a_slot_that_was_never_written_is_blank():
    space = ragged_space()
    value = read(space, allocate(space, 1), 0)
    assert (value["text"], value["sequence"], value["choice"], value["custom"]) == ("", (), (0, 0), None)
    assert value["stack"].shape == value["graph"].nodes.shape == (0, 2)


def test_a_value_may_be_a_view_of_the_slot_that_it_is_written_to():
    space = spaces.Tuple([spaces.Box(0, 9, (2,))] * 2)
    buffer = allocate(space, 1)
    write(space, ([1, 2], [3, 4]), buffer, 0)
    write(space, read(space, buffer, 0)[::-1], buffer, 0)
    assert np.array(read(space, buffer, 0)).tolist() == [[3, 4], [1, 2]]
    write_batch(space, read(space, buffer)[::-1], buffer)
    assert np.array(read(space, buffer, 0)).tolist() == [[1, 2], [3, 4]]


def test_a_thousand_leaves_round_trip():
    space = spaces.Dict({f"k{i}": spaces.Discrete(5000) for i in range(1000)})
    buffer, value = allocate(space, 2), space.sample()
    write(space, value, buffer, 1)
    assert_same(read(space, buffer, 1), value)


def test_leaves_lists_paths_shapes_and_dtypes_in_the_order_of_the_space():
    space = spaces.Dict([("z", spaces.Tuple([spaces.Discrete(2), spaces.Text(3)])), ("a", spaces.Box(0, 1, (2,)))])
    expected = (
        (("z", 0), space["z"][0], (), np.int64),
        (("z", 1), space["z"][1], None, None),
        (("a",), space["a"], (2,), np.float32),
    )
    assert spacecodec.leaves(space) == pickle.loads(pickle.dumps(Codec(space))).leaves() == expected
