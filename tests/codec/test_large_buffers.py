import ctypes
import mmap
import os
import shutil
import sys
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import psutil
import pytest
from gymnasium import spaces

from spacecodec import LayoutError, allocate, nbytes, read, write, write_batch
from spacecodec._os.platform import SYSTEM
from tests.helpers import SANITIZED, assert_same
from tests.systems import WINDOWS

TEXT, IMAGE = spaces.Text(5), spaces.Box(0, 255, (64, 64), np.uint8)
measures_memory = pytest.mark.skipif(SANITIZED, reason="the sanitizer keeps memory of its own")


def resident():
    return psutil.Process().memory_info().rss


@measures_memory
def test_unused_room_costs_no_resident_memory():
    before = resident()
    buffer = allocate(TEXT, 1000)
    write_batch(TEXT, ["hello"] * 1000, buffer)
    assert read(TEXT, buffer)[-1] == "hello"
    assert resident() - before < buffer.nbytes / 50


@measures_memory
@pytest.mark.parametrize(("text", "bytes_each"), [(None, 64), ("go", 128), ("x" * 100, 256), ("x" * 300, 768)])
@pytest.mark.needs("overcommit")
def test_blank_and_short_values_share_their_pages(text, bytes_each):
    buffer, before = allocate(TEXT, (100, 1000)), resident()
    for row in range(100):
        if text is not None:
            write_batch(TEXT, [text] * 1000, buffer, row)
        assert read(TEXT, buffer, row) == (text or "",) * 1000
    assert resident() - before < buffer.n * bytes_each


@pytest.mark.parametrize("ragged_bytes", [8, 127, 128, 600, 2048, 9000])
def test_values_of_any_length_replace_each_other_and_spare_their_neighbours(ragged_bytes):
    space, random = spaces.Tuple([TEXT, spaces.Discrete(9)]), np.random.default_rng(0)
    edges = [room - 8 + step for room in (8, 32, 128, 512, 2048, ragged_bytes) for step in (-1, 0, 1)]
    lengths = [length for length in edges if 0 <= length <= ragged_bytes - 8]
    buffer, expected = allocate(space, 3, ragged_bytes=ragged_bytes), ["", "", ""]
    for turn in range(300):
        slot = random.integers(3)
        expected[slot] = "abcdefg"[turn % 7] * random.choice(lengths)
        write(space, (expected[slot], 0), buffer, slot)
        assert_same(read(space, buffer), (tuple(expected), np.zeros(3, np.int64)))
    assert buffer.nbytes < 3 * 4 / 3 * ragged_bytes + 256


@pytest.mark.parametrize(
    ("note", "n", "memory", "message"),
    [
        (TEXT, 2**37, None, r"^\d+ bytes \(128.8 PiB\) .*cannot be mapped.*\['note'\].*ragged_bytes=1048576"),
        (TEXT, (2**30, 2**20), None, r"\d+ bytes.*too large.*\['note'\].*ragged_bytes=1048576"),
        (TEXT, 9, bytearray(99), r"too small.*needs \d+.*\['note'\].*9.0 MiB.*ragged_bytes=1048576"),
        (spaces.Discrete(2), 2**45, None, r"cannot be mapped.*\['image'\].*128.0 PiB\)\. Allocate fewer slots\.$"),
    ],
    ids=["unmappable", "unaddressable", "too small", "an array"],
)
def test_a_failed_allocation_gives_the_size_the_leaf_and_the_cure(note, n, memory, message):
    with pytest.raises(LayoutError, match=message):
        allocate(spaces.Dict(image=IMAGE, note=note), n, memory=memory)


def test_a_memory_map_is_filled_only_where_it_is_written(tmp_path):
    space, shape, path = spaces.Dict(image=IMAGE, note=TEXT), (4096, 16), tmp_path / "replay"
    memory, before = np.memmap(path, mode="w+", shape=nbytes(space, shape, ragged_bytes=64)), resident()
    buffer = allocate(space, shape, memory=memory, ragged_bytes=64)
    assert SYSTEM != "linux" or SANITIZED or resident() - before < buffer.nbytes / 10
    batch = {"image": np.full((2, 64, 64), 7, np.uint8), "note": ("a", "b")}
    write_batch(space, batch, buffer, ([4095, 3], [15, 0]))
    memory.flush()
    assert_same(read(space, np.memmap(path), ([4095, 3], [15, 0])), batch)
    assert WINDOWS or path.stat().st_blocks * 512 < buffer.nbytes / 10  # there a file is not sparse by default


@measures_memory
@pytest.mark.needs("mincore")
def test_named_shared_memory_is_blanked_without_being_filled():
    memory, before = SharedMemory(create=True, size=nbytes(IMAGE, 8192)), resident()
    try:
        allocate(IMAGE, 8192, memory=memory.buf).close()
        assert resident() - before < memory.size / 10
        memory.close()
    finally:
        memory.unlink()


@pytest.mark.parametrize("mode", ["r+", "c"])
@pytest.mark.parametrize("start", [0, 1001])
def test_a_used_file_is_blanked_and_what_lies_around_the_buffer_is_kept(tmp_path, mode, start):
    size, path = nbytes(IMAGE, 5000), tmp_path / "replay"
    with path.open("w+b") as file:
        file.write(b"\xff" * (size + 9000))
        file.flush()
        os.fsync(file.fileno())
        if hasattr(os, "posix_fadvise"):  # so that some of its pages are in memory, and some are not
            os.posix_fadvise(file.fileno(), 100 * mmap.PAGESIZE, 0, os.POSIX_FADV_DONTNEED)
    memory = np.memmap(path, mode=mode)
    assert not read(IMAGE, allocate(IMAGE, 5000, memory=memory[start : start + size])).any()
    assert (np.concatenate([memory[:start], memory[start + size :]]) == 0xFF).all()
    assert mode == "r+" or (np.fromfile(path, np.uint8) == 0xFF).all()


def blocks(file):
    return os.fstat(file.fileno()).st_blocks


@pytest.mark.needs("SEEK_DATA")
@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize("mapped", [np.memmap, lambda file: mmap.mmap(file.fileno(), 0)], ids=["NumPy's", "Python's"])
@pytest.mark.parametrize("has_name", [True, False])
def test_blocks_that_were_reserved_stay_so(tmp_path, is_written, mapped, has_name):
    size, path = nbytes(IMAGE, 4096), tmp_path / "replay"
    with path.open("w+b") as file:
        os.posix_fallocate(file.fileno(), 0, size)
        os.pwrite(file.fileno(), b"\xff" * (size // 2 * is_written), size // 4)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        memory = mapped(file)
        memory[size - 1] = 1  # which is not on the disk yet
        has_name or path.unlink()
        buffer = allocate(IMAGE, 4096, memory=memory)
        assert blocks(file) * 512 >= size
        assert not read(IMAGE, buffer).any()


@pytest.mark.needs("SEEK_DATA")
def test_they_stay_so_in_a_file_that_is_no_longer_open(tmp_path):
    size, path, map_file = nbytes(IMAGE, 4096), tmp_path / "replay", ctypes.CDLL(None).mmap
    map_file.restype = ctypes.c_void_p
    with path.open("w+b") as file:
        os.posix_fallocate(file.fileno(), 0, size)
        address = map_file(None, ctypes.c_size_t(size), 3, mmap.MAP_SHARED, file.fileno(), ctypes.c_long(0))
    allocate(IMAGE, 4096, memory=(ctypes.c_char * size).from_address(address)).close()
    assert path.stat().st_blocks * 512 >= size


@pytest.mark.needs("SEEK_DATA")
def test_a_private_mapping_of_a_sparse_file_is_blanked(tmp_path):
    with (tmp_path / "replay").open("w+b") as file:
        file.truncate(nbytes(IMAGE, 64))
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    memory[-5000] = 1
    assert not read(IMAGE, allocate(IMAGE, 64, memory=memory)).any()


@pytest.mark.needs("overcommit")
def test_a_map_that_the_disk_cannot_hold_is_refused_and_left_as_it_was(tmp_path):
    count = shutil.disk_usage(tmp_path).total // 4096 + 1
    memory = np.memmap(tmp_path / "replay", mode="w+", shape=max(nbytes(IMAGE, count), nbytes(TEXT, count // 256)))
    memory[:64] = 7
    with pytest.raises(LayoutError, match=r"the disk cannot hold.*take \d+ bytes.*room for \d+ bytes"):
        allocate(IMAGE, count, memory=memory)
    assert (memory[:64] == 7).all()
    assert read(TEXT, allocate(TEXT, count // 256, memory=memory), 0) == ""  # the room for text may never be used


def test_finding_the_file_of_a_map_writes_nothing(tmp_path):
    memory = np.memmap(tmp_path / "replay", mode="w+", shape=nbytes(IMAGE, 1))
    seen = set()
    sys.setprofile(lambda *_: seen.add(memory[:16].tobytes()))
    try:
        allocate(IMAGE, 1, memory=memory)
    finally:
        sys.setprofile(None)
    assert seen == {bytes(16), memory[:16].tobytes()}
