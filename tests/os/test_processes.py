"""Also fails when `multiprocessing` moves a private name that we use."""

import ctypes
import multiprocessing
import os
import subprocess
import sys

import pytest

from spacecodec._os import processes
from tests.envs import hang

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def process():
    process = FORK.Process(target=hang)
    process.start()
    yield process
    process.kill()
    process.join()


def test_an_ended_process_gives_back_its_descriptors_and_keeps_its_exit_code(process):
    sentinel = process.sentinel
    processes.terminate([process])
    processes.close_descriptors(process)
    assert processes.describe_exit(process.exitcode) == "was killed by SIGTERM"
    with pytest.raises(OSError, match="Bad file descriptor"):
        os.fstat(sentinel)


def test_a_disowned_process_is_no_longer_a_child(process):
    assert process in multiprocessing.active_children()
    processes.disown([process])
    assert process not in multiprocessing.active_children()


def test_a_raw_array_is_told_from_other_arrays():
    assert processes.is_shared_array(multiprocessing.RawArray("b", 1))
    assert not processes.is_shared_array((ctypes.c_byte * 1)())


@pytest.mark.skipif(sys.platform != "linux", reason="it uses Linux's ptrace")
def test_the_wait_for_a_killed_process_that_a_debugger_holds_is_bounded(process):
    seize = f"import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, {process.pid}, 0, 0), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", seize], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as debugger:
        try:
            if int(debugger.stdout.readline()) != 0:
                pytest.skip("this system does not let one process trace another")
            processes.kill([process])
            assert not processes.has_ended(process)
        finally:
            debugger.kill()
