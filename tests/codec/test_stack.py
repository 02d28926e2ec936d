import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from spacecodec import Codec, EncodeError, allocate, stack, take, write_batch
from tests.envs import nested_space
from tests.helpers import assert_same, concatenate, times
from tests.strategies import all_spaces, seeds


@settings(max_examples=times(300))
@given(all_spaces, st.integers(1, 4), seeds, st.sampled_from([list, tuple, iter, lambda x: np.fromiter(x, object)]))
def test_it_gives_what_gymnasiums_concatenate_does(space, count, seed, container):
    space.seed(seed)
    values = [space.sample() for _ in range(count)]
    assert_same(stack(space, container(values)), concatenate(space, values))
    assert_same(Codec(space).stack([]), take(space, concatenate(space, values), slice(0)))


def test_the_batch_is_new_and_has_the_spaces_dtype():
    value = np.ones(2, np.float32)
    batch = stack(spaces.Box(0, 1, (2,)), [value, [0, 1]])
    value[:] = 0
    assert_same(batch, np.float32([[1, 1], [0, 1]]))


@pytest.mark.parametrize("space", [nested_space(), spaces.Box(0, 1, (2,))])
def test_a_row_that_its_mask_would_have_left_out_is_named(space):
    with pytest.raises(EncodeError, match="those rows that its mask picks. It is in row 1"):
        stack(space, [space.sample(), None])


def test_a_batch_is_no_sequence_of_values():
    space = nested_space()
    with pytest.raises(EncodeError, match="expected a sequence of single values"):
        stack(space, concatenate(space, [space.sample()]))


@pytest.mark.parametrize("space", [nested_space(), spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (2,))])])
@pytest.mark.parametrize("container", [list, lambda values: np.fromiter(values, object)])
def test_what_takes_a_batch_points_to_stack_for_a_sequence(space, container):
    values = container([space.sample() for _ in range(3)])
    for attempt in (lambda: write_batch(space, values, allocate(space, 3)), lambda: take(space, values, 0)):
        with pytest.raises(EncodeError, match="make a batch of it with `stack`"):
            attempt()


def test_as_many_tuples_as_each_has_items_are_not_taken_for_their_transposed_batch():
    space, values = spaces.Tuple([spaces.Discrete(9)] * 2), np.fromiter([(1, 2), (3, 4)], object)
    for use in (lambda: take(space, values, [0]), lambda: write_batch(space, values, allocate(space, 2))):
        with pytest.raises(EncodeError, match="with `stack`"):
            use()
