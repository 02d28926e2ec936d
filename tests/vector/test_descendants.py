"""The simulators that environments start, when their workers are forced, replaced or lost."""

import contextlib
import multiprocessing
import subprocess
import sys
from functools import partial

import psutil
import pytest

from spacecodec import WorkerError
from tests.envs import counters, hang
from tests.helpers import is_gone, wait_until
from tests.systems import QUICK, WINDOWS, hang_in_compiled_code, kill_self
from tests.vector.programs import guarded

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Calling `close`")

SLEEP = "import time; time.sleep(110)"
STUBBORN = f"import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); {SLEEP}"
LAUNCHER = f"import subprocess, sys; print(subprocess.Popen([sys.executable, '-c', {SLEEP!r}], stdout=-3).pid)"


def start_simulators(env):
    """A child in a session of its own that ignores SIGTERM, and a grandchild whose parent has gone."""
    env.simulator = subprocess.Popen([sys.executable, "-c", STUBBORN], stdout=subprocess.PIPE, start_new_session=True)
    env.simulator.stdout.readline()
    return env.simulator.pid, int(subprocess.check_output([sys.executable, "-c", LAUNCHER]))


@pytest.fixture
def watched():
    """Makes ids into processes, none of which outlives the test."""
    found = []

    def watch(*groups):
        found.extend(psutil.Process(pid) for group in groups for pid in group)
        return groups

    yield watch
    for process in found:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize("trap", [kill_self, hang])
def test_a_replaced_worker_takes_its_simulators_and_no_other_process(make_any, watched, trap):
    envs = make_any(counters(2), max_restarts=1, step_timeout=1 if trap is hang else None)
    lost, kept = watched(*envs.apply(start_simulators))
    (ours,) = watched([subprocess.Popen([sys.executable, "-c", SLEEP]).pid])
    envs.reset()
    envs.call_each("arm", [("step", trap)], env_ids=[0])
    assert envs.step([0, 0])[3].tolist() == [True, False]
    assert list(map(is_gone, [*lost, *kept, *ours])) == [True, True, False, False, False]


@pytest.mark.parametrize("arguments", [{"terminate": True}, {"timeout": 0.5}, {}], ids=str)
def test_a_forced_worker_takes_its_simulators(make, watched, arguments):
    envs = make(counters(1))
    (pids,) = watched(*envs.apply(start_simulators))
    envs.call_async("run", hang_in_compiled_code)
    with pytest.raises(multiprocessing.TimeoutError, match="timed out"):
        envs.call_wait(0.1)
    envs.close(**arguments)
    assert all(map(is_gone, pids))


@pytest.mark.parametrize("is_noticed", [True, False])
def test_a_worker_that_crashes_and_is_not_replaced_takes_them_too(make, watched, is_noticed):
    envs = make(counters(1))
    (pids,) = watched(*envs.apply(start_simulators))
    envs.processes[0].kill()
    wait_until(partial(is_gone, envs.processes[0].pid))
    with pytest.raises(WorkerError, match="no replacement") if is_noticed else contextlib.nullcontext():
        envs.reset() if is_noticed else envs.close()
    assert all(map(is_gone, pids))


def test_what_a_worker_leaves_running_when_it_closes_is_meant_to_run(make, watched):
    envs = make(counters(1))
    (pids,) = watched(*envs.apply(start_simulators))
    envs.close()
    assert not any(map(is_gone, pids))


def start_without_variables(env):
    process = multiprocessing.get_context(QUICK).Process(target=hang)
    process.start()
    return process.pid, subprocess.Popen(["sleep", "110"], env={}).pid


@pytest.mark.skipif(WINDOWS, reason="a program there needs some variables")
@pytest.mark.parametrize("has_crashed", [False, pytest.param(True, marks=pytest.mark.needs("marks in limits"))])
def test_a_fork_and_a_program_with_no_variables_are_found(make, watched, has_crashed):
    envs = make(counters(1), daemon=False)
    (pids,) = watched(*envs.apply(start_without_variables))
    if has_crashed:
        envs.processes[0].kill()
        wait_until(partial(is_gone, envs.processes[0].pid))
    envs.close(terminate=True)
    assert all(map(is_gone, pids))


@pytest.mark.needs("marks in limits")
@pytest.mark.parametrize("handler", ["signal.SIG_IGN", "signal.getsignal(signal.SIGINT)"], ids=["forced", "cut short"])
def test_a_stuck_worker_whose_parent_is_killed_takes_its_simulators(start, watched, handler):
    source = f"""
        from tests.vector.test_descendants import start_simulators
        envs = AsyncVectorEnv(counters(1))
        (pids,) = envs.apply(start_simulators)
        envs.apply(lambda env: (signal.signal(signal.SIGINT, {handler}), print(*pids, flush=True), hang()))
    """
    program, pids = start(guarded(source))
    watched(pids)
    program.kill()
    wait_until(lambda: all(map(is_gone, pids)))
    program.communicate()
