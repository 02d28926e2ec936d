"""Indices, with NumPy as the oracle."""

import contextlib
import itertools
import math
import warnings
from collections import deque

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings

from spacecodec import Codec, EncodeError, LayoutError, allocate, nbytes, read, take, write, write_batch
from tests.helpers import arrange, assert_same, times
from tests.strategies import all_spaces, fixed_spaces, random_index, samples, seeds, shapes

NUMBER = spaces.Discrete(10_000)


def numbered(shape):
    return np.arange(math.prod(shape)).reshape(shape)


def filled(space, batch, shape, **options):
    buffer = allocate(space, shape, **options)
    write_batch(space, batch, buffer)
    return buffer


def picked(array, idx):
    """What NumPy picks, or None if it refuses. Older versions only warn of some indices that are out of range."""
    with warnings.catch_warnings(), contextlib.suppress(IndexError, DeprecationWarning):
        warnings.simplefilter("error", DeprecationWarning)
        return np.asarray(array[idx])


def valid_indices(seed, shape, count):
    random, array = np.random.default_rng(seed), numbered(shape)
    indices = [random_index(random, shape) for _ in range(count)]
    return [(idx, positions) for idx in indices if (positions := picked(array, idx)) is not None]


@pytest.mark.parametrize("shape", [(), (0,), (1,), (5,), (3, 4), (1, 3), (2, 0), (3, 2, 4), (2, 1, 3, 2)], ids=str)
def test_an_index_picks_what_numpy_picks_or_is_refused_as_there(shape):
    random, array = np.random.default_rng(0), numbered(shape)
    buffer, target, refused = filled(NUMBER, array, shape), allocate(NUMBER, shape), 0
    for _ in range(2000):
        idx = random_index(random, shape, error_rate=0.05)
        expected = picked(array, idx)
        if expected is None:
            refused += 1
            for call, arguments in [(read, [buffer]), (take, [array]), (write_batch, [0, target])]:
                with pytest.raises(IndexError):
                    call(NUMBER, *arguments, idx)
            continue
        for result in (read(NUMBER, buffer, idx), read(NUMBER, buffer, idx, copy=True), take(NUMBER, array, idx)):
            assert_same(result, expected[()], idx)
        oracle, rows = read(NUMBER, target, copy=True).reshape(-1).copy(), random.integers(99, size=expected.shape)
        for position, row in zip(expected.flat, rows.flat, strict=True):
            oracle[position] = row
        write_batch(NUMBER, rows, target, idx)
        assert np.array_equal(np.ravel(read(NUMBER, target)), oracle), idx
    assert 0 < refused < 1600


@settings(max_examples=times(300))
@given(fixed_spaces | all_spaces, shapes, seeds)
def test_any_index_reads_any_space(space, shape, seed):
    values, buffer = samples(space, math.prod(shape), seed), allocate(space, shape)
    for slot, value in zip(np.ndindex(shape), values, strict=True):
        write(space, value, buffer, slot)
    assert_same(read(space, buffer), arrange(space, values, numbered(shape)))
    for idx, positions in valid_indices(seed, shape, 6):
        assert_same(read(space, buffer, idx), arrange(space, values, positions), idx)
        assert_same(read(space, buffer, idx, copy=True), arrange(space, values, positions), idx)


@settings(max_examples=times(200))
@given(fixed_spaces | all_spaces, shapes, seeds)
def test_any_index_writes_any_space_and_the_last_of_a_repeated_row_wins(space, shape, seed):
    codec, values, holds = Codec(space), samples(space, math.prod(shape), seed), numbered(shape)
    buffer = codec.allocate(shape)
    codec.write_batch(arrange(space, values, holds), buffer)
    for idx, positions in valid_indices(seed, shape, 4):
        rows = len(values) + numbered(positions.shape)
        values += samples(space, rows.size, len(values))
        codec.write_batch(arrange(space, values, rows), buffer, idx)
        for position, row in zip(positions.flat, rows.flat, strict=True):
            holds.flat[position] = row
        assert_same(codec.read(buffer), arrange(space, values, holds), idx)


@settings(max_examples=times(400))
@given(fixed_spaces | all_spaces, shapes.filter(lambda shape: shape and all(shape)), seeds)
def test_take_indexes_a_batch_of_any_space(space, shape, seed):
    values = samples(space, math.prod(shape), seed)
    batch = arrange(space, values, numbered(shape))
    for idx, positions in valid_indices(seed, shape, 6):
        assert_same(take(space, batch, idx), arrange(space, values, positions), idx)


@settings(max_examples=times(100))
@given(shapes, seeds)
def test_a_batch_that_is_a_view_of_the_buffer_is_written_as_it_was(shape, seed):
    space = spaces.Tuple([NUMBER, NUMBER])
    indices = valid_indices(seed, shape, 40)
    for (target, slots), (source, rows) in itertools.pairwise(indices):
        if slots.shape == rows.shape:
            buffer = filled(space, (numbered(shape), -numbered(shape)), shape)
            write_batch(space, read(space, buffer, source)[::-1], buffer, target)
            expected = numbered(shape)
            expected.flat[slots.ravel()] = -rows.ravel()
            assert np.array_equal(read(space, buffer), (expected, -expected))


@pytest.mark.parametrize(
    ("target", "source"),
    [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[::-1], np.s_[:]), ([3, 2, 1, 0], np.s_[:])],
)
def test_overlapping_rows_move_as_in_numpy(target, source):
    array, buffer = numbered((4, 50)), filled(NUMBER, numbered((4, 50)), (4, 50))
    array[target] = array[source].copy()
    write_batch(NUMBER, read(NUMBER, buffer, source), buffer, target)
    assert_same(read(NUMBER, buffer), array)


def test_an_index_may_be_a_view_of_the_slots_that_it_overwrites():
    buffer = filled(NUMBER, [1, 2, 0], 3)
    write_batch(NUMBER, [9000, 9001, 9002], buffer, read(NUMBER, buffer))
    assert read(NUMBER, buffer).tolist() == [9002, 9000, 9001]


@pytest.mark.parametrize(
    ("idx", "is_view"),
    [
        *[(idx, True) for idx in (1, (1, 2), np.int8(1), np.array(1), np.s_[::-2, 1], (..., 0), (None, 0), ...)],
        *[(idx, False) for idx in ([1], range(2), np.s_[:, [0]], ([0], [1]), np.ones(3, bool))],
    ],
    ids=str,
)
def test_integers_and_slices_give_views_and_arrays_give_copies(idx, is_view):
    space = spaces.Box(0, 99, (2,), np.int64)
    batch = numbered((3, 4, 2))
    buffer = filled(space, batch, (3, 4))
    for result, whole in [(read(space, buffer, idx), read(space, buffer)), (take(space, batch, idx), batch)]:
        assert np.shares_memory(result, whole) == is_view
        assert result.flags.writeable
    copied = read(space, buffer, idx, copy=True)
    assert copied.flags.owndata
    assert copied.flags.c_contiguous


@pytest.mark.parametrize(
    "idx",
    [
        *(-1, (0, -1), np.int8(-1), np.array(-1), [0, -1], ([0], [-4]), np.s_[:, np.array([-1], np.int8)]),
        *(3, (0, 4), 2**63, -(2**63), 2**64, 10**5000, [2**32], [2**61, 2**62], np.array([2**64 - 1], np.uint64)),
    ],
    ids=lambda _: "",
)
def test_a_negative_or_too_large_integer_is_out_of_range_wherever_it_stands(idx):
    buffer = allocate(NUMBER, (3, 4))
    for call, arguments in [(read, [buffer]), (take, [numbered((3, 4))]), (write_batch, [0, buffer])]:
        with pytest.raises(IndexError, match="out of range for axis"):
            call(NUMBER, *arguments, idx)


@pytest.mark.parametrize(
    ("idx", "error", "message"),
    [
        (-1, IndexError, r"-1 .* write `i % 3`"),
        (np.array([2**64 - 1], np.uint64), IndexError, "18446744073709551615"),
        ((0, 0, 0), IndexError, "own axes are never indexed"),
        ((..., 0, 0, 0), IndexError, "too many"),
        ((..., ...), IndexError, "only one"),
        (([0, 1], [0, 1, 2]), IndexError, r"\(2,\), \(3,\).*do not broadcast"),
        (np.ones((3, 3), bool), IndexError, r"mask of shape \(3, 3\)"),
        ((None,) * 40, IndexError, "32 axes"),
        ((None,) * 30, LayoutError, "33 axes"),
        *[(idx, IndexError, "made of integers") for idx in ([0.0], np.zeros(0), [[0], [0, 1]], [2**70], {0}, [None])],
        *[(idx, error, "made of integers") for idx in (1.0, "a") for error in (IndexError, TypeError)],
        (slice(0.5), TypeError, "slice indices"),
        (slice(0, 1, 0), ValueError, "zero"),
        ((np.broadcast_to(0, (2**40, 1)), np.broadcast_to(0, 2**40)), MemoryError, "more slots than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_index_is_explained(idx, error, message):
    space = spaces.Box(0, 1, (2,))
    with pytest.raises(error, match=message):
        read(space, allocate(space, (3, 4)), idx)


def test_no_index_reaches_outside_the_buffer():
    random, shape = np.random.default_rng(0), (3, 2, 4)
    size = nbytes(NUMBER, shape)
    memory = np.full(3 * size, 0xAB, np.uint8)
    buffer = filled(NUMBER, numbered(shape), shape, memory=memory[size : 2 * size])
    header, served = memory[: size + 128].copy(), 0
    edges = [0, 1, 2, 3, 4, -1, 24, 2**31, 2**32, 2**61, 2**62, 2**63 - 1, -(2**63)]
    makers = [int, lambda x: [x, 0], lambda x: np.array([[x]]).astype(np.uint64), lambda x: slice(x, None, -x or 1)]
    makers += [lambda x: slice(None, x, x or 1), lambda x: slice(x, x), lambda _: None, lambda _: ..., np.bool_]
    for _ in range(10_000):
        idx = tuple(random.choice(makers)(int(random.choice(edges))) for _ in range(random.integers(1, 5)))
        with contextlib.suppress(IndexError):
            rows = read(NUMBER, buffer, idx)
            assert np.isin(rows, range(24)).all()
            write_batch(NUMBER, np.zeros_like(rows), buffer, idx)
            served += 1
    assert served > 1000
    assert np.array_equal(memory[: size + 128], header)
    assert (memory[2 * size :] == 0xAB).all()


def test_an_index_that_changes_while_it_is_read_is_still_checked():
    rows, mask, buffer = np.zeros(2, np.intp), np.ones(3, bool), allocate(NUMBER, (3, 3, 3))

    class Meddler:
        def __init__(self, meddle):
            self.meddle = meddle

        def __index__(self):
            self.meddle()
            return 0

    with pytest.raises(IndexError, match="out of range"):
        read(NUMBER, buffer, (rows, slice(Meddler(lambda: rows.fill(2**40)), None)))
    with pytest.raises(IndexError, match="too many"):
        read(NUMBER, buffer, (slice(Meddler(lambda: mask.resize((3, 3), refcheck=False)), None), mask, 0))


@pytest.mark.parametrize("n", [(3, 4), [3, 4], np.array([3, 4]), deque([np.int8(3), 4])], ids=str)
def test_n_may_be_a_shape(n):
    buffer = allocate(NUMBER, n)
    assert (buffer.shape, buffer.n, buffer.nbytes) == ((3, 4), 12, nbytes(NUMBER, n))
    assert "shape=(3, 4)" in repr(buffer)


@pytest.mark.parametrize("n", [3, (3,), np.int8(3), np.array(3)], ids=str)
def test_a_count_is_a_shape_with_one_axis(n):
    assert allocate(NUMBER, n).shape == (3,)


@pytest.mark.parametrize(
    ("n", "error", "message"),
    [
        (1e6, TypeError, "integer"),
        ((2, 0.5), TypeError, "integer"),
        ({2, 3}, TypeError, "integer"),
        ((-2, -3), LayoutError, "negative"),
        ((2**40, 2**40), LayoutError, "too large"),
        ((2**40, 0, 2**40), LayoutError, "too large"),
        ((1,) * 32, LayoutError, "32 axes"),
        ((1,) * 33, LayoutError, "limit is 32"),
    ],
)
def test_an_impossible_shape_is_refused(n, error, message):
    with pytest.raises(error, match=message):
        allocate(spaces.MultiBinary(2), n)


@pytest.mark.parametrize("idx", [(1, 2), (np.int8(1), np.array(2)), (1, ..., 2)], ids=str)
def test_write_takes_an_integer_for_each_axis(idx):
    buffer = allocate(NUMBER, (2, 3))
    write(NUMBER, 7, buffer, idx)
    assert read(NUMBER, buffer).tolist() == [[0, 0, 0], [0, 0, 7]]


@pytest.mark.parametrize("idx", [1, (1,), (1, [2]), (1, slice(1)), slice(1), [1, 2], np.array([1, 2]), None], ids=str)
def test_write_sends_several_slots_to_write_batch(idx):
    with pytest.raises((IndexError, TypeError), match="write_batch"):
        write(NUMBER, 7, allocate(NUMBER, (2, 3)), idx)


def test_a_flag_chooses_between_two_slots():
    buffer = allocate(NUMBER, 2)
    write(NUMBER, 7, buffer, True)
    assert (read(NUMBER, buffer, False), read(NUMBER, buffer, True)) == (0, 7)


MIXED = spaces.Dict(number=NUMBER, pair=spaces.Box(0, 9, (2,), np.uint8), text=spaces.Text(3))


@pytest.mark.parametrize("given_shape", [(3,), (1, 3), (3, 1), (1, 3, 1)], ids=str)
@pytest.mark.parametrize("idx", [0, np.s_[:1], np.s_[0, :, None], np.s_[None, :1, :, None]], ids=str)
def test_axes_of_length_one_are_forgiven_in_a_batch(given_shape, idx):
    values, buffer = samples(MIXED, 3, 0), allocate(MIXED, (2, 3))
    write_batch(MIXED, arrange(MIXED, values, numbered(given_shape)), buffer, idx)
    assert_same(read(MIXED, buffer, 0), arrange(MIXED, values, range(3)))


@pytest.mark.parametrize("space", [*MIXED.values(), spaces.Sequence(spaces.Sequence(NUMBER)), spaces.OneOf([NUMBER])])
@pytest.mark.parametrize("given_shape", [(), (1,), (3,), (2, 1), (1, 3), (3, 2), (6,), (2, 3, 2)], ids=str)
def test_a_batch_is_never_broadcast_or_reshaped(space, given_shape):
    batch = arrange(space, samples(space, 12, 1), numbered(given_shape))
    with pytest.raises(EncodeError):
        write_batch(space, batch, allocate(space, (2, 3)))


@pytest.mark.parametrize(
    ("key", "bad", "message"),
    [
        ("number", 0.5, "holds exactly, got 0.5"),
        ("number", None, "got None"),
        ("number", "7", "got '7'"),
        ("pair", [1, 300], "got 300"),
        ("pair", [1, 2, 3], r"expected shape \(2,\), got \(3,\)"),
        ("text", 5, "a str"),
        ("text", "x" * 99, "ragged_bytes=107"),
    ],
)
@pytest.mark.parametrize(("shape", "row"), [((6,), "4"), ((2, 3), r"\(1, 1\)")])
def test_a_row_that_does_not_fit_is_named_and_nothing_is_written(key, bad, message, shape, row):
    values, buffer = samples(MIXED, 6, 0), allocate(MIXED, 9, ragged_bytes=64)
    rows = [bad if i == 4 else value[key] for i, value in enumerate(values)]
    batch = {**arrange(MIXED, values, numbered(shape)), key: rows if len(shape) == 1 else [rows[:3], rows[3:]]}
    before = bytes(buffer)
    with pytest.raises(EncodeError, match=rf"^\['{key}'\]: .*{message}.* row {row} "):
        write_batch(MIXED, batch, buffer, 8 - numbered(shape))
    assert bytes(buffer) == before


def test_a_wrong_number_in_an_array_is_named_by_its_row_and_a_wrong_shape_is_not():
    space = MIXED["pair"]
    with pytest.raises(EncodeError, match=r"got 256.* row \(1, 0\) "):
        write_batch(space, numbered((2, 3, 1, 2)) + 250, allocate(space, (2, 3)))
    with pytest.raises(EncodeError, match=r"expected shape \(2, 3, 2\), got \(2, 3, 4\)[^0-9]*$"):
        write_batch(space, numbered((2, 3, 4)), allocate(space, (2, 3)))
