"""One slot and one batch, against Gymnasium's shared-memory functions."""

from functools import partial

import pytest
from gymnasium.vector import utils

import spacecodec
from benchmarks.workloads import SPACES
from tests.helpers import assert_same, concatenate

SLOTS = 16
pytestmark = pytest.mark.parametrize("name", SPACES)


def filled(name):
    """A space, a value for each slot, and those in a buffer of ours and in Gymnasium's shared memory."""
    space = SPACES[name]()
    space.seed(0)
    values = [space.sample() for _ in range(SLOTS)]
    ours, theirs = spacecodec.allocate(space, SLOTS), utils.create_shared_memory(space, SLOTS)
    spacecodec.write_batch(space, concatenate(space, values), ours)
    for index, value in enumerate(values):
        utils.write_to_shared_memory(space, index, value, theirs)
    return space, values, ours, theirs


def test_write(timed, name):
    space, values, ours, theirs = filled(name)
    values[3] = space.sample()
    timed(
        partial(spacecodec.write, space, values[3], ours, 3),
        partial(utils.write_to_shared_memory, space, 3, values[3], theirs),
    )
    assert_same(spacecodec.read(space, ours), concatenate(space, values))


def test_read(timed, name):
    space, values, ours, theirs = filled(name)
    batch = timed(partial(spacecodec.read, space, ours), partial(utils.read_from_shared_memory, space, theirs, SLOTS))
    assert_same(batch, concatenate(space, values))
