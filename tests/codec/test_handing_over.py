"""Each way in which docs/storage.md says that a buffer does or does not reach another process."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from gymnasium import spaces

from spacecodec import allocate, nbytes, read, write_batch
from tests.systems import QUICK, START_METHODS, UNFORKED, WINDOWS

SPACE, SHAPE = spaces.Dict(n=spaces.Discrete(99), text=spaces.Text(5)), (2, 1, 3)
SIZE = nbytes(SPACE, SHAPE, ragged_bytes=256)


def lay_out(memory):
    return allocate(SPACE, SHAPE, memory=memory, ragged_bytes=256)


@pytest.fixture(params=["its own", "memmap"])
def buffer(request, tmp_path):
    if request.param == "its own":
        return lay_out(None)
    buffer = lay_out(np.memmap(tmp_path / "replay", mode="w+", offset=5000, shape=SIZE + 24)[24:])
    if not WINDOWS:  # which keeps the name of a file that is mapped
        (tmp_path / "replay").unlink()
    return buffer


def fill(buffer):
    assert buffer.shape == SHAPE
    write_batch(SPACE, {"n": [4, 5], "text": ["a", "b"]}, buffer, ([1, 0], 0, [0, 2]))


def fill_received(receive):
    fill(receive())


def assert_filled(buffer):
    assert read(SPACE, buffer)["n"].tolist() == [[[0, 0, 5]], [[4, 0, 0]]]
    assert read(SPACE, buffer, (1, 0))["text"] == ("a", "", "")


@pytest.mark.parametrize("method", START_METHODS)
def test_an_argument_of_a_process_is_shared(buffer, method):
    child = multiprocessing.get_context(method).Process(target=fill, args=(buffer,))
    child.start()
    child.join()
    assert_filled(buffer)


@pytest.mark.parametrize("method", sorted({QUICK, "spawn"}))
@pytest.mark.parametrize("way", ["Queue", "Pipe"])
def test_a_buffer_sent_to_a_running_process_is_shared(buffer, way, method):
    context = multiprocessing.get_context(method)
    queue, (theirs, ours) = context.Queue(), context.Pipe()
    send, receive = (queue.put, queue.get) if way == "Queue" else (ours.send, theirs.recv)
    child = context.Process(target=fill_received, args=(receive,))
    child.start()
    send(buffer)
    child.join()
    assert_filled(buffer)


@pytest.mark.parametrize("way", ["task", "initargs", "executor"])
def test_a_buffer_given_to_a_pool_is_shared(buffer, way):
    context = multiprocessing.get_context(UNFORKED)
    if way == "executor":
        with ProcessPoolExecutor(1, context) as executor:
            executor.submit(fill, buffer).result()
    else:
        with context.Pool(1, *[(), (fill, (buffer,))][way == "initargs"]) as pool:
            pool.apply(*[(int,), (fill, (buffer,))][way == "task"])
    assert_filled(buffer)


def sent(buffer):
    """To this process. A pipe would block its only reader, where the registered spaces are enough to fill it."""
    return ForkingPickler.loads(ForkingPickler.dumps(buffer))


def test_a_buffer_can_be_handed_on(buffer):
    fill(sent(sent(buffer)))
    assert_filled(buffer)


def test_memory_that_would_not_be_shared_is_refused_by_the_sender(tmp_path):
    np.zeros(SIZE, np.uint8).tofile(tmp_path / "replay")
    _, ours = multiprocessing.Pipe()
    for memory in (
        np.zeros(SIZE, np.uint8),
        np.memmap(tmp_path / "replay", mode="c"),
        np.memmap(tmp_path / "replay").copy(),
    ):
        with pytest.raises(TypeError, match="cannot be sent"):
            ours.send(lay_out(memory))
    with pytest.raises(RuntimeError, match="through inheritance"):
        ours.send(lay_out(multiprocessing.RawArray("b", SIZE)))


@pytest.mark.needs("changes to a mapped file")
def test_a_file_that_has_taken_the_name_of_the_mapped_one_is_not_sent(tmp_path):
    mapped = np.memmap(tmp_path / "replay", mode="w+", shape=SIZE)
    (tmp_path / "replay").unlink()
    lay_out(np.memmap(tmp_path / "replay", mode="w+", shape=SIZE))
    with pytest.raises(TypeError, match="opened by its name"):
        multiprocessing.Pipe()[0].send(lay_out(mapped))


def test_a_view_of_a_buffer_that_arrived_twice_is_written_as_it_was(buffer):
    again = sent(buffer)
    read(SPACE, buffer)["n"][:] = np.arange(6).reshape(SHAPE)
    write_batch(SPACE, read(SPACE, again), buffer, np.s_[::-1, :, ::-1])
    assert read(SPACE, buffer)["n"].ravel().tolist() == [5, 4, 3, 2, 1, 0]


class Closing:
    """When it is pickled it closes a buffer, as another thread might then, and opens something in its place."""

    def __init__(self, buffer, open_other):
        self.buffer, self.open_other = buffer, open_other

    def __reduce__(self):
        self.buffer.close()
        self.others = [self.open_other() for _ in range(32)]  # lower numbers may be free too
        return int, ()


def fill_first(buffer, _):
    fill(buffer)


@pytest.mark.parametrize("other", ["buffer", "pipe"])
def test_a_buffer_that_is_closed_as_a_process_starts_is_never_taken_for_another(capfd, other):
    buffer = lay_out(None)
    closing = Closing(buffer, multiprocessing.Pipe if other == "pipe" else lambda: lay_out(None))
    child = multiprocessing.get_context("spawn").Process(target=fill_first, args=(buffer, closing))
    child.start()
    child.join()
    assert other == "pipe" or not any(read(SPACE, successor)["n"].any() for successor in closing.others)
    assert child.exitcode == 0 or "the buffer was closed" in capfd.readouterr().err
