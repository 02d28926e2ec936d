import contextlib
import gc
import sys

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from hypothesis import given, settings

from spacecodec import (
    Codec,
    EncodeError,
    LayoutError,
    allocate,
    flatten_batch,
    leaves,
    nbytes,
    read,
    take,
    write,
    write_batch,
)
from tests.envs import nested_space, ragged_space
from tests.helpers import SANITIZED, times
from tests.strategies import samples, seeds, unpickled_spaces


def nest(depth):
    space, value = spaces.Discrete(2), 1
    for _ in range(depth):
        space, value = spaces.Tuple([space]), (value,)
    return space, value


def test_nesting_stops_at_a_hundred_levels():
    space, value = nest(100)
    buffer = allocate(space, 1)
    write(space, value, buffer, 0)
    assert read(space, buffer, 0) == value
    circular = spaces.Dict()
    circular["self"] = circular
    for space in (nest(101)[0], circular):
        for function in (leaves, lambda space: nbytes(space, 1)):
            with pytest.raises(LayoutError, match="100 levels"):
                function(space)


@pytest.mark.parametrize(
    ("space", "n", "options", "message"),
    [
        (spaces.Discrete(2), 2**62, {}, "too large"),
        (spaces.Discrete(2), 2**57, {}, "cannot be mapped"),
        (spaces.Text(2), 1, {"ragged_bytes": 2**64}, "too large"),
        (spaces.MultiBinary([2**40, 2**40]), 1, {}, "too large"),
        (spaces.Discrete(2), -1, {}, "negative"),
        ({"a": spaces.Discrete(2)}, 1, {}, "Gymnasium space"),
    ],
)
def test_an_impossible_buffer_is_refused(space, n, options, message):
    with pytest.raises(LayoutError, match=message):
        allocate(space, n, **options)


@settings(max_examples=times(200))
@given(unpickled_spaces, seeds)
def test_reading_damaged_bytes_gives_a_value_or_a_layout_error(space, seed):
    random = np.random.default_rng(seed)
    value, memory = samples(space, 1, seed)[0], np.zeros(nbytes(space, 1, ragged_bytes=30_000), np.uint8)
    buffer = allocate(space, 1, memory=memory, ragged_bytes=30_000)
    with contextlib.suppress(EncodeError):
        write(space, value, buffer, 0)
    good = memory.copy()
    used = np.flatnonzero(good)
    for trial in range(20):
        # Damage near the real data gets past the first length check; damage everywhere tests the header too.
        where = np.minimum(random.choice(used, 3) + random.integers(8, size=3), len(good) - 1) if trial else slice(None)
        memory[:] = good
        memory[where] = random.integers(256, size=memory[where].shape)
        for source in (buffer, memory):
            try:
                result = read(space, source, 0)
            except (LayoutError, IndexError):
                continue
            assert type(result) is type(value)


@pytest.mark.parametrize(("space", "rounds"), [(nested_space(), 250_000), (ragged_space(), 10_000)])
def test_reference_counts_and_memory_stay_flat(space, rounds):
    value, buffer, memory = space.sample(), allocate(space, 1), bytearray(nbytes(space, 1))
    allocate(space, 1, memory=memory).close()
    misfit = {**value, max(value): None}

    def exercise(count):
        for _ in range(count):
            write(space, value, buffer, 0)
            write(space, read(space, buffer, 0), memory, 0)
            read(space, memory)
            with contextlib.suppress(EncodeError):
                write(space, misfit, buffer, 0)

    def counts():
        gc.collect()  # what earlier tests have left behind holds dtypes too
        dtypes = [np.dtype(code) for code in ("f4", "i8", "i1")]
        return [sys.getrefcount(item) for item in (space, value, buffer, memory, *value.values(), *dtypes)]

    exercise(1000)
    references, resident = counts(), psutil.Process().memory_info().rss
    exercise(1000 if SANITIZED else times(rounds))
    assert np.allclose(counts(), references, rtol=0, atol=100)
    assert SANITIZED or psutil.Process().memory_info().rss - resident < 1 << 20


@pytest.mark.parametrize(("space", "rounds"), [(nested_space(), 15_000), (ragged_space(), 1000)])
def test_indexing_leaks_no_reference_and_no_memory(space, rounds):
    buffer, rows, mask = allocate(space, (3, 2), ragged_bytes=4096), np.array([2, 0]), np.eye(3, 2, dtype=bool)
    indices = [1, np.s_[::2, 1], (rows, rows[:, None] // 2), rows.astype(np.uint8), mask, [0]]
    batch, keys = read(space, buffer, copy=True), [max(space)]
    misfit = {**batch, max(batch): [[None] * 2] * 3}

    def exercise(count):
        for _ in range(count):
            for idx in indices:
                write_batch(space, take(space, batch, idx), buffer, idx)
                read(space, buffer, idx)
                read(space, buffer, idx, keys)
            with contextlib.suppress(IndexError):
                read(space, buffer, (rows, rows))
            with contextlib.suppress(EncodeError):
                write_batch(space, misfit, buffer)

    def counts():
        gc.collect()  # what earlier tests have left behind holds dtypes too
        dtypes = [np.dtype(code) for code in ("f4", "i8", "i1", np.intp)]
        return [sys.getrefcount(item) for item in (space, buffer, rows, keys, *indices[1:], *batch.values(), *dtypes)]

    exercise(100)
    references, resident = counts(), psutil.Process().memory_info().rss
    exercise(200 if SANITIZED else max(times(rounds), 200))
    assert np.allclose(counts(), references, rtol=0, atol=100)
    assert SANITIZED or psutil.Process().memory_info().rss - resident < 1 << 20


@pytest.mark.parametrize("leaf", [spaces.Discrete(2), spaces.Tuple([])], ids=["a leaf", "nothing"])
@pytest.mark.parametrize(
    "use",
    [
        Codec,
        leaves,
        lambda space: allocate(space, 1),
        lambda space: nbytes(spaces.Sequence(space), 1),
        lambda space: take(space, (), 0),
        lambda space: flatten_batch(space, ()),
    ],
)
def test_a_space_with_too_many_leaves_is_refused_at_once(leaf, use):
    for _ in range(30):
        leaf = spaces.Tuple([leaf, leaf])
    with pytest.raises(LayoutError, match="too many leaves; the limit is 1,000,000"):
        use(leaf)
