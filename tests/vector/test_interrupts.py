"""Ctrl-C, or a `close` from a handler or a thread, at any moment."""

import contextlib
import random
import re
import signal
import threading
import time
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError

import spacecodec
from spacecodec._engine.parent.backend import uninterrupted
from tests.envs import counters
from tests.helpers import ROOT, ROUNDS, in_rounds, is_gone, times
from tests.systems import ALARM, set_alarm

# The timer's signal is in use here.
pytestmark = [pytest.mark.timeout(method="thread"), pytest.mark.filterwarnings("ignore:Calling `close`")]

MASK = np.array([True, False, True])


def calls(envs):
    """Every public call. Each entry leaves nothing pending, and none has Python code between two halves."""

    def halves(start, finish):
        return partial(next, zip(iter(start, ...), iter(finish, ...), strict=True))

    entries = [
        partial(envs.reset, seed=1),
        partial(envs.reset, seed=[1, 2, 3], options={"reset_mask": MASK}),
        halves(partial(envs.reset_async), envs.reset_wait),
        partial(envs.call, "echo", 1),
        halves(partial(envs.call_async, "label"), envs.call_wait),
        partial(envs.call_each, "echo", [(1,), (2,)], env_ids=[2, 0]),
        partial(envs.get_attr, "label"),
        partial(envs.set_attr, "note", [1, 2], env_ids=np.array([0, 1])),
        partial(envs.render),
        partial(getattr, envs, "observations"),
    ]
    for form in (list, np.array):
        entries += [
            partial(envs.step, form([0, 0, 0])),
            halves(partial(envs.step_async, form([0, 0, 0])), envs.step_wait),
            halves(partial(envs.send, form([0, 0]), form([2, 0])), envs.recv),
            halves(partial(envs.send, form([0, 0, 0])), partial(envs.recv, 3, 60)),
        ]
    return entries


def cycle(entries, rng):
    """Run the entries for ever, in some order."""
    while True:
        for entry in rng.sample(entries, len(entries)):
            entry()


@contextlib.contextmanager
def alarm(handler):
    before = signal.signal(ALARM, handler)
    try:
        yield set_alarm
    finally:
        set_alarm(0)
        signal.signal(ALARM, before)


def test_reset_works_after_each_of_thousands_of_interrupts(make):
    envs, rng = make(counters(3, [2, 3, 9])), random.Random(0)
    entries = calls(envs)
    envs.reset()
    with alarm(signal.default_int_handler) as ring_in:
        for _ in range(times(2000)):
            entry, delay = rng.choice(entries), rng.uniform(1e-6, 4e-4)
            with contextlib.suppress(KeyboardInterrupt):
                ring_in(delay)
                while True:
                    entry()
            assert envs.reset()[0][:, 2].tolist() == [0, 0, 0]
            assert envs.step([4, 5, 6])[0][:, 2:4].tolist() == [[1, 4], [1, 5], [1, 6]]


def test_reset_works_in_the_handler_of_an_interrupt_that_struck_between_two_halves(make):
    envs = make(counters(2))
    envs.reset()
    envs.step_async([0, 0])
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        assert envs.reset()[0][:, 2].tolist() == [0, 0]


@pytest.mark.parametrize("closer", ["handler", "thread"])
@in_rounds
def test_a_close_at_any_moment_ends_the_call_and_the_workers(make, closer, turn):
    rng = random.Random(turn)
    for _ in range(times(40) // ROUNDS):
        envs, delay = make(counters(3, [2, 3, 9])), rng.uniform(1e-6, 4e-3)
        envs.reset()
        thread = threading.Thread(target=lambda envs=envs, delay=delay: (time.sleep(delay), envs.close()))
        with alarm(lambda *_, envs=envs: envs.close()) as ring_in, pytest.raises(ClosedEnvironmentError):  # noqa: PT012
            ring_in(delay) if closer == "handler" else thread.start()
            cycle(calls(envs), rng)
        if closer == "thread":
            thread.join()
        assert all(is_gone(process.pid) for process in envs.processes)


def test_ctrl_c_is_put_off_until_an_uninterrupted_block_has_ended():
    finished = []
    with pytest.raises(KeyboardInterrupt), uninterrupted():
        finished.append(signal.raise_signal(signal.SIGINT))
    assert finished == [None]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


class Interrupting:
    """`isinstance` asks for `__class__`, which is where an abstract class lets a signal in."""

    @property
    def __class__(self):
        raise KeyboardInterrupt


def test_an_interrupt_inside_isinstance_comes_out_as_itself(make):
    envs, space = make(counters(2)), spaces.Dict(text=spaces.Text(3))
    buffer = spacecodec.allocate(space, 1)
    for attempt in (
        lambda: envs.step(Interrupting()),
        lambda: envs.send(Interrupting(), []),
        lambda: envs.send([0], [Interrupting()]),
        lambda: spacecodec.read(space, buffer, keys=Interrupting()),
        lambda: spacecodec.write_batch(space, {"text": Interrupting()}, buffer),
    ):
        with pytest.raises(KeyboardInterrupt):
            attempt()


def test_compiled_code_asks_isinstance_of_no_literal_tuple_that_could_raise():
    """Cython splits such a tuple into calls whose errors it does not check. It checks a tuple in a variable."""
    sources = [path for path in (ROOT / "spacecodec").rglob("*") if path.suffix in (".pyx", ".pxd")]
    tuples = [found for path in sources for found in re.findall(r"isinstance\([^,]+,\s*\(([^)]*)\)", path.read_text())]
    names = {name.strip() for found in tuples for name in found.split(",")}
    assert {"tuple", "list"} <= names <= {"tuple", "list", "dict", "set", "frozenset", "str", "bytes"}
