"""What is particular to `threads=True`. The contract and the state machine cover the rest."""

import contextvars
import gc
import multiprocessing
import sqlite3
import sys
import threading
import time
import traceback
import weakref
from functools import partial

import numpy as np
import pytest
from gymnasium.error import ClosedEnvironmentError

from spacecodec import WorkerError
from spacecodec.vector import AsyncVectorEnv, make_vec
from tests.envs import WIDE, Counter, Gate, Scripted, counters, fail
from tests.helpers import assert_same_rollout, run_python, script, wait_until
from tests.systems import QUICK, open_handles
from tests.vector.conftest import factory
from tests.vector.test_in_process import Tally, Unpicklable, interrupt

ZEROS = [0, 0, 0]
VARIABLE = contextvars.ContextVar("variable", default="unset")


@pytest.fixture
def make():
    with factory(AsyncVectorEnv, threads=True) as make:
        yield make


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path))
    gate.open()


def workers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("spacecodec-")}


class Journal(Counter):
    """SQLite refuses to be used in another thread than the one that opened it."""

    def __init__(self, closed):
        super().__init__()
        self.database, self.closed = sqlite3.connect(":memory:"), closed

    def _spring(self, method):
        if method != "init":
            self.database.execute("select 1")
        if method == "close":
            self.database.close()
            self.closed.append(threading.get_ident())


@pytest.mark.parametrize(("num_workers", "count"), [(None, 3), (2, 2)])
def test_an_environment_is_made_used_and_closed_in_one_thread(make, num_workers, count):
    closed, token = [], Unpicklable()
    envs = make([lambda: token and Journal(closed)] * 3, num_workers=num_workers)
    envs.reset()
    envs.step(ZEROS)
    used = envs.call("run", threading.get_ident)
    envs.close()
    assert sorted(closed) == sorted(used)
    assert len({*used, threading.get_ident()}) == count + 1
    assert envs.processes == []


def test_each_thread_starts_with_a_copy_of_the_context_variables(make):
    def build():
        VARIABLE.set("the caller's")
        envs = make(counters(2))
        envs.apply(lambda _: VARIABLE.set("its own"), env_ids=[0])
        return envs.apply(lambda _: VARIABLE.get()), VARIABLE.get()

    assert contextvars.copy_context().run(build) == (("its own", "the caller's"), "the caller's")


@pytest.mark.parametrize("width", [5, WIDE])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_results_are_those_of_processes(make, width, mode):
    env_fns = counters(3, [2, 3, 5], width=width)
    with AsyncVectorEnv(env_fns, autoreset_mode=mode, context=QUICK) as oracle:
        assert_same_rollout(make(env_fns, autoreset_mode=mode), oracle, 20)


def test_environments_wait_at_the_same_time(make):
    barrier = threading.Barrier(40)
    envs = make([lambda: Counter(traps={"init": barrier.wait, "step": barrier.wait})] * 40)
    envs.reset()
    assert envs.step([1] * 40)[0][:, 2].tolist() == [1] * 40


def test_what_was_received_stays_as_it_was(make):
    class Keeper(Counter):
        def step(self, action):
            self.note.count += 1
            return *super().step(action)[:4], {"tally": self.note}

    envs, given = make([Keeper] * 2), Tally()
    envs.reset()
    envs.set_attr("note", given)
    kept = *envs.step([0, 0])[4]["tally"], *envs.get_attr("note")
    envs.step([0, 0])
    assert [tally.count for tally in (given, *kept, *envs.get_attr("note"))] == [0, 1, 1, 1, 1, 2, 2]


@pytest.mark.parametrize("error", [KeyError("broken"), KeyboardInterrupt()])
def test_an_exception_is_the_very_object_with_its_frames(make, error):
    def trap():
        raise error

    envs = make([Counter, partial(Counter, traps={"step": trap})])
    envs.reset()
    with pytest.raises(type(error)) as raised:
        envs.step([0, 0])
    assert raised.value is error
    assert [frame.name for frame in traceback.extract_tb(error.__traceback__)][-3:] == ["step", "_spring", "trap"]
    assert envs.reset()[0][:, 1].tolist() == [2, 2]


def test_a_thread_that_exits_is_a_lost_worker(make):
    envs = make([Counter, partial(Counter, traps={"step": sys.exit}), Counter])
    envs.reset()
    envs.send(ZEROS)
    with pytest.raises(WorkerError, match=r"environments \[1\] has exited"):
        envs.recv()
    assert envs.recv().env_ids.tolist() == [0, 2]
    with pytest.raises(WorkerError, match="has exited as it started"):
        make([partial(Counter, traps={"init": sys.exit})])


def test_one_object_cannot_be_two_environments(make):
    env = Counter()
    with pytest.raises(ValueError, match="two of env_fns returned the same object"):
        make([lambda: env] * 2)


def test_a_failed_constructor_closes_the_others(make):
    closed, before = [], workers()
    with pytest.raises(KeyError, match="the simulator broke"):
        make([partial(Journal, closed), partial(Counter, traps={"init": fail}), partial(Journal, closed)])
    assert len(closed) == 2
    assert workers() <= before


def test_a_timeout_and_ctrl_c_end_a_wait(make, gate):
    envs = make([Counter, partial(Counter, traps={"step": gate})])
    envs.reset()
    envs.step_async([1, 2])
    with pytest.raises(multiprocessing.TimeoutError, match=r"Environments \[.*1\] have not answered"):
        envs.step_wait(0.05)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, interrupt).start() or envs.step_wait()
    gate.open()
    assert envs.step_wait()[0][:, 3].tolist() == [1, 2]


def test_no_wait_uses_the_processor(make):
    envs = make([partial(Scripted, info=lambda: time.sleep(0.5) or {})] * 8)
    envs.reset()
    envs.step_async([0] * 8)
    before = time.process_time()
    envs.step_wait()
    assert time.process_time() - before < 0.25  # a single spinner would take twice that


@pytest.mark.parametrize("arguments", [{"timeout": 0.2}, {"terminate": True}, {}])
def test_close_names_what_it_leaves_running_which_closes_later(make, gate, arguments):
    closed = []
    envs = make([partial(Counter, traps={"close": partial(closed.append, i)}) for i in range(3)])
    envs.reset()
    envs.apply(lambda env: env.arm("step", gate), env_ids=[1])
    envs.send(ZEROS)
    wait_until(lambda: gate.is_reached() and len(envs.ready_ids) == 2)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.recv(timeout=0.01)
    with pytest.warns(RuntimeWarning, match=r"Environments \[.*1.*\] were left running"):
        envs.close(**arguments)
    wait_until(lambda: sorted(closed) == [0, 2])
    gate.open()
    wait_until(lambda: closed[2:] == [1])


@pytest.mark.filterwarnings("ignore:Calling `close` while waiting")
def test_another_thread_can_close_during_a_wait(make, gate):
    envs = make([partial(Counter, traps={"step": gate})])
    envs.reset()
    closer = threading.Thread(target=lambda: (wait_until(gate.is_reached), envs.close(timeout=60)))
    closer.start()
    with pytest.raises(ClosedEnvironmentError, match="closed during"):
        envs.step([0])
    gate.open()
    closer.join()


def test_one_that_is_dropped_ends_its_threads_even_if_its_functions_lead_to_it():
    class Owner:
        def __init__(self):
            self.envs = AsyncVectorEnv([lambda: self and Counter()] * 2, threads=True)

    gc.collect()
    before, handles, owner = workers(), open_handles(), Owner()
    owner.envs.reset()
    owner = weakref.ref(owner)
    gc.collect()
    assert owner() is None
    wait_until(lambda: workers() <= before)
    assert open_handles() <= handles


def test_a_stuck_environment_lets_the_program_exit_and_the_others_are_closed(tmp_path):
    source = """
        import multiprocessing
        from spacecodec.vector import AsyncVectorEnv
        from tests.envs import Counter, hang

        traps = [{"step": hang}, {"close": lambda: print("closed")}]
        envs = AsyncVectorEnv([lambda own=own: Counter(traps=own) for own in traps], threads=True)
        envs.reset()
        envs.step_async([0, 0])
        try:
            envs.step_wait(0.1)
        except multiprocessing.TimeoutError:
            pass
    """
    result = run_python(script(tmp_path, source))
    assert result.stdout == "closed\n"
    assert "Environments [0] were left running" in result.stderr


@pytest.mark.parametrize("mode", ["async", "vector_entry_point"])
def test_make_vec_takes_threads(mode):
    with make_vec("CartPole-v1", 4, mode, {"threads": True, "num_workers": 2}) as envs:
        envs.reset(seed=0)
        envs.step(np.zeros(4, int))
        assert len(set(envs.apply(lambda _: threading.get_ident())) - {threading.get_ident()}) == 2


def test_a_reset_may_replace_one_that_is_still_queued(tmp_path):
    gate = Gate(tmp_path)
    with AsyncVectorEnv(counters(2), threads=True, num_workers=1) as envs:
        envs.reset()
        envs.apply(Counter.arm, "step", gate, env_ids=[0])
        envs.send([0], [0])
        envs.send_reset([1], seed=1)
        envs.reset_async(seed=5)
        gate.open()
        envs.reset_wait()
        assert envs.get_attr("last_seed") == (5, 6)
