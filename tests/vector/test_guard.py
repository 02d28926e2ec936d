"""A second thread, or a signal handler, that comes while the engine is in use."""

import contextlib
import signal
import sys
import threading

import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

from tests.envs import counters
from tests.systems import SPARE_SIGNAL

pytestmark = pytest.mark.filterwarnings("ignore:Calling `close`")


class Signalling:
    """Has a signal handled in the middle of the call that pickles it."""

    def __reduce__(self):
        signal.raise_signal(SPARE_SIGNAL)
        return int, (1,)


@contextlib.contextmanager
def handling(function):
    before = signal.signal(SPARE_SIGNAL, lambda *_: function())
    try:
        yield
    finally:
        signal.signal(SPARE_SIGNAL, before)


ENTRIES = {
    "step": lambda envs: envs.step([0, Signalling()]),
    "send": lambda envs: envs.send([Signalling()], [1]),
    "reset": lambda envs: envs.reset(options={"x": Signalling()}),
    "call": lambda envs: envs.set_attr("note", Signalling()),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_closing_from_a_handler_ends_the_call_and_the_workers(make, entry):
    envs = make(counters(2))
    envs.reset()
    with handling(envs.close), pytest.raises(ClosedEnvironmentError, match="closed during"):
        ENTRIES[entry](envs)
    assert [process.exitcode for process in envs.processes] == [0, 0]


@pytest.mark.parametrize("entry", ENTRIES)
def test_any_other_use_from_a_handler_is_refused_and_disturbs_nothing(make, entry):
    envs, refused = make(counters(2)), []
    envs.reset()

    def intrude():
        for attempt in (envs.reset, envs.recv, envs.step_wait, envs.render, lambda: envs.observations):
            with pytest.raises(RuntimeError, match="one thread at a time") as caught:
                attempt()
            refused.append(caught.type)

    with handling(intrude):
        ENTRIES[entry](envs)
    envs.recv()
    assert len(refused) >= 5
    assert envs.get_attr("steps") == {"step": (1, 1), "send": (0, 1)}.get(entry, (0, 0))


def test_two_threads_that_step_at_once_get_results_or_errors_and_never_hang(make):
    envs, counts, interval = make(counters(2)), [], sys.getswitchinterval()
    envs.reset()

    def step():
        for _ in range(1000):
            for attempt in (lambda: envs.step_async([np.int64(1), 1]), envs.step_wait):
                with contextlib.suppress(RuntimeError, AlreadyPendingCallError, NoAsyncCallError):
                    if result := attempt():
                        counts.append(result[0][:, 2].tolist())

    threads = [threading.Thread(target=step, daemon=True) for _ in range(2)]
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert counts
    assert sorted(counts) == [[step, step] for step in range(1, len(counts) + 1)]
