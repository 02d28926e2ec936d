"""A replay buffer, against a loop over one plain NumPy array for each leaf."""

import itertools
import operator
from functools import reduce

import numpy as np
import pytest
from gymnasium.vector.utils import batch_space

import spacecodec
from benchmarks.workloads import SPACES
from tests.helpers import assert_same

STEPS = {"box": 20_000, "nested": 20_000, "wide": 2_000, "frames": 500}
NUM_ENVS, DRAWS = 16, 256
pytestmark = pytest.mark.parametrize("name", STEPS)


class Replays:
    """The same steps in a buffer and in plain arrays."""

    def __init__(self, name):
        self.space, self.steps = SPACES[name](), STEPS[name]
        self.buffer = spacecodec.allocate(self.space, (self.steps, NUM_ENVS))
        batches = [batch_space(self.space, NUM_ENVS).sample() for _ in range(8)]
        self.fresh = batches.pop()
        order = np.arange(self.steps) % len(batches)
        self.arrays = [np.stack(parts)[order] for parts in zip(*map(self.parts_of, batches), strict=True)]
        for step, choice in enumerate(order):
            spacecodec.write_batch(self.space, batches[choice], self.buffer, step)

    def parts_of(self, batch):
        return [reduce(operator.getitem, leaf.path, batch) for leaf in spacecodec.leaves(self.space)]


def test_add(timed, name):
    replays = Replays(name)
    space, buffer, batch, arrays = replays.space, replays.buffer, replays.fresh, replays.arrays
    parts, our_steps, their_steps = replays.parts_of(batch), *(itertools.cycle(range(replays.steps)) for _ in range(2))

    def ours():
        spacecodec.write_batch(space, batch, buffer, next(our_steps))

    def theirs():
        step = next(their_steps)
        for array, part in zip(arrays, parts):  # noqa: B905 (`strict` would slow the baseline)
            array[step] = part

    timed(ours, theirs)
    for _ in range(replays.steps):
        ours()
        theirs()
    assert_same(replays.parts_of(spacecodec.read(space, buffer)), arrays)


def test_draw(timed, name):
    replays, random = Replays(name), np.random.default_rng(0)
    space, buffer, arrays = replays.space, replays.buffer, replays.arrays
    picks = [(random.integers(replays.steps, size=DRAWS), random.integers(NUM_ENVS, size=DRAWS)) for _ in range(997)]
    upcoming = itertools.cycle(picks)

    def ours():
        pick = next(upcoming)
        return pick, spacecodec.read(space, buffer, pick)

    def theirs():
        pick = next(upcoming)
        return pick, [array[pick] for array in arrays]

    pick, drawn = timed(ours, theirs)
    assert_same(replays.parts_of(drawn), [array[pick] for array in arrays])
