from functools import partial

import pytest
from gymnasium.vector import utils

import spacecodec
from benchmarks.workloads import SPACES

SLOTS = 16
pytestmark = [pytest.mark.parametrize("name", SPACES), pytest.mark.benchmark(max_time=0.2)]


def test_write(versus, name):
    space = SPACES[name]()
    value, ours, theirs = space.sample(), spacecodec.allocate(space, SLOTS), utils.create_shared_memory(space, SLOTS)
    versus(
        partial(spacecodec.write, space, value, ours, 3),
        partial(utils.write_to_shared_memory, space, 3, value, theirs),
    )
    slots = [spacecodec.read(space, ours), utils.read_from_shared_memory(space, theirs, SLOTS)]
    assert any(spacecodec.flatten_batch(space, batch, one_hot=False)[3].any() for batch in slots)


def test_read(versus, name):
    space = SPACES[name]()
    batch = versus(
        partial(spacecodec.read, space, spacecodec.allocate(space, SLOTS)),
        partial(utils.read_from_shared_memory, space, utils.create_shared_memory(space, SLOTS), SLOTS),
    )
    assert batch in utils.batch_space(space, SLOTS)
