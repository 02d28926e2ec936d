import contextlib
import ctypes
import dataclasses
import enum
import faulthandler
import itertools
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import NoAsyncCallError

from spacecodec import EncodeError, WorkerError, register
from spacecodec.vector import AsyncVectorEnv
from tests.envs import POINT_MAPPING, WIDE, Counter, Gate, PointSpace, Scripted, counters, fail, hang
from tests.helpers import assert_same, is_gone, shown, wait_until
from tests.systems import KILLED, KILLED_CODE, QUICK, WINDOWS, kill_self, signal_self

ONES = np.ones(3, np.int64)


class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class Unbuildable:
    def __reduce__(self):
        return fail, ()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


def throw(cls, *args):
    raise cls(*[threading.Lock() if arg == "lock" else arg for arg in args])


def segfault():
    faulthandler.disable()
    faulthandler._read_null() if WINDOWS else ctypes.string_at(0)  # there ctypes would catch it


def die_leaving_a_child():
    if WINDOWS:
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(3)"], close_fds=False)
    elif os.fork() == 0:  # it inherits every descriptor
        time.sleep(3)
        os._exit(0)
    kill_self()


@pytest.mark.parametrize("arguments", [(TwoArguments, "its text", 2), (ValueError, "its text", "lock")])
def test_an_exception_that_cannot_travel_is_a_worker_error_with_its_text(make, arguments):
    envs = make(counters(3))
    with pytest.raises(WorkerError, match=r"(?s)its text.*in throw") as caught:
        envs.call_each("run", [(partial(throw, *arguments),)], env_ids=[1])
    assert (caught.value.env_ids, caught.value.exitcode) == ((1,), None)


@pytest.mark.parametrize("cls", [StopIteration, KeyboardInterrupt, EOFError, Frozen])
def test_an_unusual_exception_arrives_as_itself(make, cls):
    with pytest.raises(cls):
        make(counters(3)).call("run", partial(throw, cls))


def test_local_classes_keep_their_identity_both_ways(make_any):
    class Broken(Exception):
        pass

    class Move(enum.Enum):
        LEFT = 1

    class Local(Counter):
        def check(self, move):
            raise Broken(move is Move.LEFT, move)

    with pytest.raises(Broken) as caught:
        make_any([lambda: Local()]).call("check", Move.LEFT)
    assert caught.value.args == (True, Move.LEFT)


@pytest.mark.parametrize("bad", [threading.Lock, Unbuildable])
@pytest.mark.parametrize("part", ["info", "obs"])
def test_a_result_that_cannot_travel_is_a_worker_error_and_the_others_are_kept(make, bad, part):
    good = partial(Scripted, PointSpace())
    envs = make([good, partial(good, **{part: lambda: {"x": bad()}}), good])
    envs.reset()
    for attempt in (partial(envs.step, ONES), lambda: (envs.send(ONES), envs.recv())):
        with pytest.raises(WorkerError, match="cannot be (pickled|rebuilt)") as caught:
            attempt()
        assert caught.value.env_ids == (1,)
        assert "['x']" in str(caught.value)
        assert envs.recv().env_ids.tolist() == [0, 2]
    with pytest.raises(WorkerError, match="cannot be (pickled|rebuilt)"):
        make(counters(2)).call("run", bad)


@pytest.mark.parametrize(
    ("trap", "text", "exitcode"),
    [
        (segfault, r"0xC0000005 \(access violation\)", 0xC0000005) if WINDOWS else (segfault, "SIGSEGV", -11),
        (partial(os._exit, 3), "code 3", 3),
        (die_leaving_a_child, KILLED, KILLED_CODE),
    ],
)
def test_a_death_is_reported_while_others_are_still_stepping(make_any, trap, text, exitcode):
    envs = make_any([partial(Counter, traps={"step": each}) for each in (hang, trap)])
    envs.reset()
    envs.step_async([0, 0])
    wait_until(lambda: is_gone(envs.processes[1].pid))
    with pytest.raises(WorkerError, match=text) as caught:
        envs.step_wait(timeout=1)
    assert (caught.value.env_ids, caught.value.exitcode) == ((1,), exitcode)


def test_after_a_death_during_a_call_the_others_take_new_calls(make):
    envs = make(counters(2))
    with pytest.raises(WorkerError, match=KILLED):
        envs.call_each("run", [(kill_self,), (int,)])
    assert envs.get_attr("label", env_ids=[1]) == (1,)


def test_a_death_in_the_middle_of_a_large_message_is_reported(make):
    envs = make(counters(2))
    envs.call_async("run", lambda: (threading.Timer(0.3, kill_self).start(), bytes(40 << 20)))
    wait_until(lambda: is_gone(envs.processes[0].pid))
    with pytest.raises(WorkerError, match=KILLED):
        envs.call_wait()


@pytest.mark.filterwarnings("ignore:Environments")
@pytest.mark.parametrize(("trap", "error"), [(fail, KeyError), (kill_self, WorkerError)])
def test_no_process_is_left_after_a_failed_constructor(make_any, trap, error):
    before = set(multiprocessing.active_children())
    with pytest.raises(error) as caught:
        make_any([partial(Counter, traps={"init": each}) for each in (hang, trap)])
    assert "environment 1" in shown(caught.value) or caught.value.env_ids == (1,)
    assert set(multiprocessing.active_children()) == before


@pytest.mark.needs("fork")
def test_one_environment_cannot_serve_twice_in_a_worker():
    env = Counter()
    with pytest.raises(ValueError, match="same object"):
        AsyncVectorEnv([lambda: env] * 2, context=QUICK, num_workers=1)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda envs: envs.step([1, 1]), EncodeError, "expected 3 actions, got 2"),
        (lambda envs: envs.step(np.ones(4)), EncodeError, "expected 3 actions, got 4"),
        (lambda envs: envs.step(1), TypeError, "a batch of 3 actions"),
        (lambda envs: envs.step([1, 1, threading.Lock()]), EncodeError, "environment 2.*cannot be pickled"),
        (lambda envs: envs.send([1, 1], [0, 0]), ValueError, "repeated"),
        (lambda envs: envs.send([1, 1], [0, 3]), ValueError, "range"),
        (lambda envs: envs.send([1], [-1]), ValueError, "range"),
        (lambda envs: envs.send([1], []), ValueError, "no environments"),
        (lambda envs: envs.send([1, 1], [True, False]), TypeError, "flatnonzero"),
        (lambda envs: envs.recv(1), NoAsyncCallError, "0 are pending"),
        (lambda envs: envs.recv(-1), ValueError, "batch_size"),
        (lambda envs: envs.reset(seed=1.5), TypeError, "seed"),
        (lambda envs: envs.reset(options=[{}]), ValueError, "one entry for each"),
        (lambda envs: envs.reset(options={"reset_mask": np.zeros(3, bool)}), ValueError, "at least one"),
        (lambda envs: envs.reset(options=[{"reset_mask": ONES > 0}] * 3), ValueError, "one dict for all"),
        (lambda envs: envs.call(), TypeError, "name"),
        (lambda envs: envs.reset(options={"lock": threading.Lock()}), pickle.PickleError, "cannot be pickled"),
        (lambda envs: envs.call("step", 1), ValueError, "directly"),
        (lambda envs: envs.call_each("echo", [1, 2, 3]), TypeError, "tuple of arguments"),
        (lambda envs: envs.set_attr("steps", [9, 9, threading.Lock()]), pickle.PickleError, "cannot be pickled"),
    ],
)
def test_a_mistake_of_the_callers_steps_nothing_and_breaks_nothing(mistake, error, message):
    with AsyncVectorEnv(counters(3), num_workers=2) as envs:
        envs.reset()
        with pytest.raises(error, match=message):
            mistake(envs)
        assert envs.step(ONES)[0][:, 1:3].tolist() == [[1, 1]] * 3


def test_reset_works_after_an_interrupt(make, tmp_path):
    gate = Gate(tmp_path)
    envs = make(counters(3, traps={"step": gate}))
    envs.reset()
    threading.Thread(target=lambda: (wait_until(gate.is_reached), signal_self(signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        envs.step(ONES)
    gate.open()
    assert envs.reset()[0][:, 1:3].tolist() == [[2, 0]] * 3


def test_a_connection_reaches_an_environment_as_a_handle(make_any):
    envs, (ours, theirs) = make_any(counters(2)), multiprocessing.Pipe()
    envs.call("run", partial(theirs.send, "hello"))
    assert [ours.recv(), ours.recv()] == ["hello"] * 2


def make_task(number):
    class Task:
        value = number

    return Task()


def test_classes_of_the_same_name_are_told_apart(make_any):
    earlier, envs = make_task(1), make_any(counters(2))
    assert envs.call_each("run", [(partial(getattr, make_task(n), "value"),) for n in (2, 3)]) == (2, 3)
    assert [task.value for task in envs.call_each("run", [(partial(make_task, n),) for n in (5, 6)])] == [5, 6]
    assert type(envs.call("echo", earlier)[0][1][0]) is type(earlier)


def test_a_lock_in_a_closure_reaches_a_spawned_worker():
    started = multiprocessing.get_context("spawn").Event()
    with AsyncVectorEnv([lambda: Counter(traps={"init": started.set})], context="spawn"):
        assert started.is_set()


@pytest.mark.parametrize("size", [10, 3 << 20])
def test_reset_works_wherever_an_interrupt_lands(make, size):
    envs, blob = make(counters(2)), bytes(size)
    for position in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, events=events, position=position):
            # Python delivers a signal only in Python code, and compiled code calls that as it runs.
            if event in ("call", "return") and "spacecodec" in frame.f_code.co_filename and next(events) == position:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            envs.set_attr("note", blob)
            envs.reset()
            envs.step([0, 0])
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        envs.reset_async()
        assert envs.reset_wait(20)[0][:, 2].tolist() == [0, 0]
    assert position > 20


def test_a_failed_step_leaves_no_half_written_row_without_copy(make):
    space = spaces.Tuple([spaces.Box(0, 9, (WIDE,)), spaces.Discrete(2)])
    envs = make([partial(Scripted, space, obs=(np.full(WIDE, 99), 0.5))] * 2, copy=False)
    envs.reset()
    with pytest.raises(EncodeError):
        envs.step([0, 0])
    assert envs.reset(options={"reset_mask": np.array([True, False])})[0] in envs.observation_space


@pytest.mark.parametrize("options", [{"copy": True}, {"copy": False}, {"copy": False, "max_restarts": 1}], ids=str)
@pytest.mark.filterwarnings("ignore:The worker of")
@pytest.mark.needs("changes to a mapped file")
def test_a_worker_that_dies_in_the_middle_of_a_row_shows_no_torn_observation(make, tmp_path, options):
    def half_readable():
        faulthandler.disable()
        array = np.memmap(tmp_path / "row", np.int64, "w+", shape=WIDE)
        array[:] = 2
        os.truncate(tmp_path / "row", array.nbytes // 2)
        return array

    envs = make([partial(Scripted, Counter(width=WIDE).observation_space, obs=np.ones(WIDE, int))] * 2, **options)
    envs.reset()
    held = envs.step([0, 0])[0]
    envs.set_attr("results", {**envs.get_attr("results")[0], "obs": half_readable}, env_ids=[1])
    with contextlib.nullcontext() if "max_restarts" in options else pytest.raises(WorkerError, match="SIGBUS"):
        envs.step([0, 0])
    is_in_place = options == {"copy": False} and envs.shared_memory
    for batch in (held, envs.observations):
        assert set(batch[1].tolist()) == {0 if is_in_place else 1}


def test_a_setup_that_a_worker_cannot_rebuild_is_reported_at_the_first_request(make):
    class Odd(PointSpace):
        pass

    register(Odd, **{**POINT_MAPPING, "encode": partial(print, Unbuildable())})
    with pytest.raises(WorkerError, match="cannot be rebuilt.*the simulator broke"):
        make([lambda: Scripted(Odd())] * 2).reset()


def test_without_copy_the_leaves_of_a_row_are_from_one_step(make):
    space = spaces.Tuple([spaces.Box(0, 9, (WIDE,)), spaces.Text(3)])
    env_fns = [partial(Scripted, space, obs=obs) for obs in ((np.full(WIDE, 9), "new"), kill_self)]
    envs = make(env_fns, copy=False, num_workers=1)
    before = deepcopy(envs.reset()[0])
    with pytest.raises(WorkerError, match=KILLED):
        envs.step([0, 0])
    assert_same(envs.observations, before)
