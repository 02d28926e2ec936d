"""Also fails when `multiprocessing` moves a private name that we use."""

import ctypes
import multiprocessing
import subprocess
import sys

import pytest

from spacecodec._os import processes, system
from tests.envs import hang
from tests.systems import QUICK, WINDOWS, open_handles


@pytest.fixture
def process():
    process = multiprocessing.get_context(QUICK).Process(target=hang)
    process.start()
    yield process
    process.kill()
    process.join()


def test_an_ended_process_gives_back_its_descriptors_and_keeps_its_exit_code(process):
    before = open_handles()
    processes.terminate([process])
    processes.close_descriptors(process)
    assert system.describe_exit(process.exitcode) == ("was terminated" if WINDOWS else "was killed by SIGTERM")
    assert open_handles() == before - 2


def test_a_disowned_process_is_no_longer_a_child(process):
    assert process in multiprocessing.active_children()
    processes.disown([process])
    assert process not in multiprocessing.active_children()


def test_a_raw_array_is_told_from_other_arrays():
    assert processes.is_shared_array(multiprocessing.RawArray("b", 1))
    assert not processes.is_shared_array((ctypes.c_byte * 1)())


@pytest.mark.needs("ptrace")
def test_the_wait_for_a_killed_process_that_a_debugger_holds_is_bounded(process):
    seize = f"import ctypes; print(ctypes.CDLL(None).ptrace(0x4206, {process.pid}, 0, 0), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", seize], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as debugger:
        try:
            if int(debugger.stdout.readline()) != 0:
                pytest.skip("this system does not let one process trace another")
            processes.kill([process])
            assert not system.has_ended(process)
        finally:
            debugger.kill()
