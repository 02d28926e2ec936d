import copy
import gc
import mmap
import multiprocessing
import pickle
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest
from gymnasium import spaces

from spacecodec import Codec, LayoutError, allocate, nbytes, read, write
from tests.systems import START_METHODS

SPACE = spaces.Dict(n=spaces.Discrete(99), text=spaces.Text(5))
VALUE = {"n": 42, "text": "hello"}
SIZE = nbytes(SPACE, 2, ragged_bytes=64)


def lay_out(memory, space=SPACE):
    return allocate(space, 2, memory=memory, ragged_bytes=64)


def write_to_named(name):
    memory = SharedMemory(name)
    write(SPACE, VALUE, memory.buf, 1)
    memory.close()


def run_child(method, target, *args):
    child = multiprocessing.get_context(method).Process(target=target, args=args)
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.parametrize("passed", ["buffer", "raw array", "buffer over a raw array"])
def test_a_batch_read_earlier_shows_a_write_from_another_process(method, passed):
    memory = None if passed == "buffer" else multiprocessing.RawArray("b", SIZE)
    buffer = lay_out(memory)
    batch = read(SPACE, buffer)
    run_child(method, write, SPACE, VALUE, memory if passed == "raw array" else buffer, 1)
    assert batch["n"].tolist() == [0, 42]
    assert read(SPACE, buffer)["text"] == ("", "hello")


def test_named_memory_is_opened_elsewhere_and_no_cache_keeps_it_exported():
    memory = SharedMemory(create=True, size=SIZE)
    try:
        lay_out(memory.buf).close()
        run_child("spawn", write_to_named, memory.name)
        assert read(SPACE, memory.buf, 1) == VALUE
        memory.close()
    finally:
        memory.unlink()


@pytest.mark.parametrize("make", [bytearray, lambda size: mmap.mmap(-1, size), lambda size: np.ones(size, np.uint8)])
def test_any_writable_memory_is_blanked_and_usable(make):
    memory = make(SIZE + 5)
    memoryview(memory)[:] = b"\xff" * (SIZE + 5)
    buffer = lay_out(memory)
    Codec(SPACE).write(VALUE, memory, 0)
    assert [read(SPACE, buffer, 0), read(SPACE, memory, 1)] == [VALUE, {"n": 0, "text": ""}]


@pytest.mark.parametrize(
    ("memory", "message"),
    [
        (bytearray(SIZE - 1), "too small"),
        (bytes(SIZE), "read-only"),
        (memoryview(bytearray(SIZE + 1))[1:], "misaligned"),
        (np.zeros(2 * SIZE, np.uint8)[::2], "not contiguous"),
        ("text", "writable memory"),
        (np.empty(SIZE, object), "Python objects"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_memory_is_refused_with_the_reason(memory, message):
    with pytest.raises(LayoutError, match=message):
        lay_out(memory)


def test_raw_memory_has_its_header_checked_on_each_use():
    memory = bytearray(SIZE)
    with pytest.raises(LayoutError, match="never laid out"):
        read(SPACE, memory)
    lay_out(memory).close()
    write(SPACE, VALUE, memory, 1)
    with pytest.raises(LayoutError, match="too small"):
        read(SPACE, memoryview(memory)[:100])
    lay_out(memory, spaces.Discrete(2)).close()
    with pytest.raises(LayoutError, match="another space"):
        write(SPACE, VALUE, memory, 0)


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_buffer_is_never_copied_silently(duplicate):
    with pytest.raises(TypeError, match="cannot be pickled"):
        duplicate(allocate(SPACE, 1))


def test_a_buffer_over_private_memory_is_not_sent_to_a_child():
    with pytest.raises(TypeError, match="bytearray cannot be sent"):
        run_child("spawn", print, lay_out(bytearray(SIZE)))


def test_views_outlive_the_buffer():
    with allocate(SPACE, 2) as buffer:
        view, raw = read(SPACE, buffer)["n"], memoryview(buffer)
    buffer.close()
    with pytest.raises(LayoutError, match="closed"):
        write(SPACE, VALUE, buffer, 0)
    del buffer
    gc.collect()
    view[0] = 7
    assert raw[64:72].cast("q")[0] == 7


def test_a_value_that_closes_the_buffer_does_not_crash_its_write():
    space = spaces.Box(0, 1, (1,))
    buffer = allocate(space, 1)

    class Closer:
        def __array__(self, dtype=None, copy=None):
            buffer.close()
            return np.ones(1)

    write(space, Closer(), buffer, 0)
    assert "closed" in repr(buffer)


def test_equal_dicts_share_a_buffer_and_each_keeps_its_key_order():
    entries = [("a", spaces.Discrete(9)), ("b", spaces.Discrete(9))]
    entries.append(("c", spaces.Sequence(spaces.Dict(entries))))
    one = spaces.Dict(entries)
    other = spaces.Dict([("c", spaces.Sequence(spaces.Dict(entries[1::-1]))), *entries[1::-1]])
    buffer, value = allocate(one, 1), {"a": 1, "b": 2, "c": ({"a": 3, "b": 4},)}
    write(one, value, buffer, 0)
    assert read(other, buffer, 0) == value
    assert list(read(other, buffer)) == ["c", "b", "a"]


@pytest.mark.parametrize("raw", [False, True])
def test_the_allocating_space_keeps_its_meaning_when_it_changes(raw):
    space, memory = spaces.Dict(n=spaces.Discrete(99)), bytearray(SIZE)
    codec, buffer = Codec(space), lay_out(memory, space)
    target = memory if raw else buffer
    space["more"] = spaces.Discrete(2)
    write(space, {"n": 3}, target, 0)
    assert read(space, target, 0) == codec.read(target, 0) == {"n": 3}
    assert len(codec.leaves()) == 1
    assert list(read(space, allocate(space, 1))) == ["n", "more"]
    with pytest.raises(LayoutError, match="another space"):
        read(copy.deepcopy(space), target)


@pytest.mark.parametrize("raw", [False, True])
def test_a_space_that_takes_a_dead_ones_id_is_checked_afresh(raw):
    memory = bytearray(SIZE)
    buffer = lay_out(memory, spaces.MultiBinary(2))
    for _ in range(600):
        assert read(spaces.MultiBinary(2), memory if raw else buffer).shape == (2, 2)
        with pytest.raises(LayoutError):
            read(spaces.MultiBinary(3), memory if raw else buffer)


def test_a_buffer_notices_that_its_memory_was_laid_out_again():
    memory = bytearray(SIZE)
    stale, _ = lay_out(memory), lay_out(memory, spaces.Discrete(2))
    with pytest.raises(LayoutError, match="laid out again"):
        read(SPACE, stale)


def test_gymnasiums_order_of_arguments_gets_a_hint():
    with pytest.raises(TypeError, match=r"write\(space, obs, buf, idx\)"):
        write(SPACE, 0, VALUE, allocate(SPACE, 1))
