"""Threads that share a codec, a buffer or a vector environment. Without the GIL they truly run at once."""

import contextlib
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import spacecodec
from spacecodec import Codec, LayoutError, allocate, wrappers
from spacecodec.vector import AsyncVectorEnv
from tests.envs import POINT_MAPPING, WIDE, Point, PointSpace, counters
from tests.helpers import arrange, assert_same, run_python, times
from tests.systems import FREE_THREADED, QUICK

THREADS = 6
TURNS = times(4000) if FREE_THREADED else 200
SPACE = spaces.Dict(
    image=spaces.Box(0, 2**30, (3000,), np.int32),
    pair=spaces.Tuple([spaces.Discrete(2**30), spaces.Text(9)]),
    items=spaces.Sequence(spaces.Discrete(2**30)),
)


def value(number):
    return {
        "image": np.full(3000, number, np.int32),
        "pair": (np.int64(number), str(number)),
        "items": (np.int64(number),) * (number % 3),
    }


def at_once(*functions):
    """Each in a thread of its own. Returns their results, or raises the first exception."""
    start, interval = threading.Barrier(len(functions)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(functions)) as pool:
            return list(pool.map(lambda function: (start.wait(), function())[1], functions))
    finally:
        sys.setswitchinterval(interval)


def each_thread(function):
    return [partial(function, thread) for thread in range(THREADS)]


if FREE_THREADED:

    def test_no_module_turns_the_gil_back_on():
        source = """if True:
            import importlib, pathlib, sys, spacecodec
            root = pathlib.Path(spacecodec.__file__).parent
            for path in root.rglob("*.pyx"):
                importlib.import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
            print(sys._is_gil_enabled(), "spacecodec.wrappers._relay" in sys.modules)
        """
        unforced = {name: text for name, text in os.environ.items() if name != "PYTHON_GIL"}
        assert run_python("-c", source, env=unforced).stdout == "False True\n"


@pytest.mark.parametrize("raw", [False, True])
def test_threads_share_a_codec_and_write_and_read_their_own_slots(raw):
    codec, shape = Codec(SPACE), (THREADS, 3)
    memory = bytearray(codec.nbytes(shape, ragged_bytes=256))
    buffer = codec.allocate(shape, memory=memory if raw else None, ragged_bytes=256)
    target = memory if raw else buffer

    def work(thread):
        for turn in range(TURNS // 4):
            values = [value(THREADS * turn + thread + offset) for offset in range(3)]
            codec.write_batch(arrange(SPACE, values, [2, 1]), target, (thread, [2, 1]))
            codec.write(values[0], target, (thread, 0))
            assert_same(codec.read(target, (thread, 2)), values[2])
            assert_same(codec.read(target, (thread, [1, 0])), arrange(SPACE, values, [1, 0]))
            assert (codec.read(target, keys=["image"])["image"][thread, 0] == values[0]["image"]).all()

    at_once(*each_thread(work))


def test_threads_flatten_and_take_with_one_space():
    space = spaces.Dict(a=spaces.Discrete(THREADS), b=spaces.Box(0, 9, (2,)))

    def work(thread):
        batch = {"a": np.array([0, thread]), "b": np.full((2, 2), thread, np.float32)}
        for _ in range(TURNS):
            assert_same(spacecodec.unflatten_batch(space, spacecodec.flatten_batch(space, batch)), batch)
            assert spacecodec.take(space, batch, 1)["a"] == thread

    at_once(*each_thread(work))


def test_threads_that_each_bring_new_spaces_fill_and_empty_the_caches():
    space = spaces.Dict(n=spaces.Discrete(2**30))
    buffer = allocate(space, THREADS)

    def work(thread):
        for turn in range(TURNS // 2):
            spacecodec.write(deepcopy(space), {"n": turn}, buffer, thread)
            assert spacecodec.read(deepcopy(space), memoryview(buffer), thread) == {"n": turn}

    at_once(*each_thread(work))


def test_a_buffer_that_is_closed_under_threads_gives_right_values_and_then_an_error():
    def work(buffer, has_begun, thread):
        view = None
        with pytest.raises(LayoutError, match="closed"):  # noqa: PT012
            while True:
                spacecodec.write(SPACE, value(thread), buffer, thread)
                view = spacecodec.read(SPACE, buffer, thread)
                assert_same(view, value(thread))
                has_begun.set()
        assert view is None or (view["image"] == thread).all()

    for _ in range(TURNS // 40):
        buffer, has_begun = allocate(SPACE, THREADS, ragged_bytes=256), threading.Event()
        close = partial(lambda buffer, has_begun: (has_begun.wait(20), buffer.close()), buffer, has_begun)
        at_once(*each_thread(partial(work, buffer, has_begun)), close, close)


def test_spaces_are_registered_under_threads():
    def work(thread):
        for turn in range(TURNS // 40):
            space = spaces.Tuple([type("Mine", (PointSpace,), {})(), SPACE])
            spacecodec.register(type(space[0]), **POINT_MAPPING)
            with allocate(space, 1, ragged_bytes=256) as buffer:
                spacecodec.write(space, (Point(thread, turn), value(turn)), buffer, 0)
                assert_same(spacecodec.read(space, buffer, 0), (Point(thread, turn), value(turn)))

    at_once(*each_thread(work))


def test_one_thread_changes_a_value_while_others_write_it():
    space = spaces.Dict(a=spaces.Box(0, 2**30, (500,), np.int64), b=spaces.Tuple([spaces.Discrete(2**30)]))
    buffer, shared = allocate(space, THREADS), {"a": np.zeros(500, np.int64), "b": [0]}

    def work(thread):
        for turn in range(TURNS):
            shared["a"], shared["b"][0] = np.full(500, turn), turn + 1000
            spacecodec.write(space, shared, buffer, thread)
            written = spacecodec.read(space, buffer, thread)
            assert written["a"].min() == written["a"].max() < TURNS
            assert 1000 <= written["b"][0] < TURNS + 1000

    at_once(*each_thread(work))


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda envs: envs, wrappers.RecordEpisodeStatistics], ids=["bare", "wrapped"])
def test_threads_that_step_one_vector_environment_get_an_error_and_lose_no_step(wrap, num_workers):
    def work(_):
        steps = []
        while len(steps) < TURNS // 10 or not refusals:
            try:
                steps.append(envs.step([2, 2])[0][:, 2].tolist())
            except RuntimeError as error:
                refusals.add(str(error))
        return steps

    refusals = set()
    with contextlib.closing(wrap(AsyncVectorEnv(counters(2), context=QUICK, num_workers=num_workers))) as envs:
        envs.reset()
        steps = sorted(step for found in at_once(*each_thread(work)[:3]) for step in found)
        assert steps == [[step, step] for step in range(1, len(steps) + 1)]
        assert getattr(envs, "episode_lengths", np.full(2, len(steps))).tolist() == [len(steps)] * 2
    assert all("one thread at a time" in refusal for refusal in refusals)


def test_each_thread_steps_its_own_vector_environment_and_another_drops_its_batches():
    def work(envs):
        envs.reset()
        for step in range(1, TURNS // 10):
            batches.append((step, envs.step([0, 0])[0]))
            with contextlib.suppress(IndexError):
                step, batch = batches.pop(0)
                assert (batch[:, 4:] == step).all()

    batches = [(0, np.zeros((2, 5)))] * 3
    with contextlib.ExitStack() as stack:
        made = [
            stack.enter_context(AsyncVectorEnv(counters(2, width=WIDE), context=QUICK, num_workers=n))
            for n in (1, 1, 0)
        ]
        at_once(*[partial(work, envs) for envs in made])
