"""Each system answers the same questions, and only `_os` asks which it is."""

import ast
import re
import time

import psutil
import pytest

from spacecodec import WorkerError
from spacecodec.vector import AsyncVectorEnv
from tests.envs import counters
from tests.helpers import ROOT
from tests.systems import KILLED, QUICK, kill_self
from tests.vector.conftest import USUAL

PACKAGE = ROOT / "spacecodec"
ASKING = re.compile(
    r"sys\.platform|os\.name|\bSYSTEM\b|hasattr\((os|signal|select|socket)\b|from posix|\"<sys/|time\.monotonic"
    r"|\bimport (fcntl|resource|select|msvcrt)\b|signal\.SIG(?!INT)|os\.(fork|kill|register_at_fork)\b"
)


def public_names(name):
    body = ast.parse((PACKAGE / "_os" / name).read_text()).body
    names = [node.name for node in body if isinstance(node, (ast.FunctionDef, ast.ClassDef))]
    names += [getattr(target, "id", "_") for node in body if isinstance(node, ast.Assign) for target in node.targets]
    return {name for name in names if not name.startswith("_")}


def test_posix_and_windows_supply_the_same_names():
    assert public_names("posix.py") == public_names("win32.py") > {"new_memory", "Bell"}


@pytest.mark.parametrize("headers", [["linux.h", "posix.h"], ["portable.h", "posix.h"], ["win32.h"]], ids=str)
def test_each_system_defines_all_that_the_header_declares(headers):
    declared = re.findall(r"^static inline [^(]*\b(sc_\w+)\(.*\);$", (PACKAGE / "_os/platform.h").read_text(), re.M)
    text = "".join((PACKAGE / "_os" / name).read_text() for name in headers)
    assert set(re.findall(r"^static inline [^(]*\b(sc_\w+)\(.*\) \{", text, re.M)) >= set(declared) > {"sc_sleep"}


def test_nothing_else_asks_which_system_it_is_on():
    files = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".pyx", ".pxd")]
    assert {path.parent for path in files if ASKING.search(path.read_text())} == {PACKAGE / "_os"}


def nap():
    """When it began and ended. It lasts until the caller is asleep."""
    began = time.perf_counter()
    time.sleep(0.005)
    return began, time.perf_counter()


def late_wake_ups(envs, calls):
    """How often the workers were late, and how often we were. Unless woken, they sleep for 0.5 s and we for 0.05 s."""
    workers = caller = 0
    envs.call("run", nap)
    for _ in range(calls):
        time.sleep(0.01)  # the workers sleep by now
        sent = time.perf_counter()
        began, ended = zip(*envs.call("run", nap), strict=True)
        is_calm = max(began) - sent < 0.01  # else the machine is so busy that even the way there was slow
        caller += is_calm and time.perf_counter() - max(ended) > 0.03
        workers += max(began) - sent > 0.25
    return workers, caller


def test_sleepers_are_woken_and_do_not_wait_for_their_timeouts():
    for name, setting in USUAL.items():  # at every depth, since each transport wakes in its own way
        with AsyncVectorEnv(counters(2), **setting) as envs:
            workers, caller = late_wake_ups(envs, 60)
        assert workers <= 1, name  # a busy machine may delay anyone now and then
        assert caller <= 5, name


@pytest.mark.needs("counts of voluntary switches")
def test_an_idle_worker_does_not_nap(make):
    envs = make(counters(1))
    envs.reset()
    worker = psutil.Process(envs.processes[0].pid)
    time.sleep(0.1)
    before = worker.num_ctx_switches().voluntary
    time.sleep(1)
    assert worker.num_ctx_switches().voluntary - before < 10


def test_there_may_be_more_workers_than_windows_waits_for_at_once():
    with AsyncVectorEnv(counters(66), context=QUICK) as envs:
        envs.reset()
        for step in range(1, 20):
            time.sleep(0.005)
            assert envs.step(range(66))[0][:, 2:4].tolist() == [[step, action] for action in range(66)]
        assert envs.get_attr("label") == tuple(range(66))
        with pytest.raises(WorkerError, match=rf"\[65\].*{KILLED}"):
            envs.call_each("run", [(kill_self,)], env_ids=[65])
    assert [process.exitcode for process in envs.processes[:65]] == [0] * 65
