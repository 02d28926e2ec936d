"""Whole programs that use a vector environment, for the tests that signal them or watch them exit."""

import contextlib
import subprocess
import sys
import textwrap

import pytest

from tests.helpers import script
from tests.systems import OWN_JOB, QUICK, START_METHODS

PRELUDE = """
        import multiprocessing, os, signal, sys, time
        from spacecodec.vector import AsyncVectorEnv
        from tests.envs import *
        from tests.systems import *
"""
settings = pytest.mark.parametrize(
    "setting",
    [
        *[{"context": method, "num_workers": 2} for method in START_METHODS],
        {"context": QUICK, "shared_memory": False},
    ],
    ids=str,
)


def guarded(source):
    """The source of a program that does all its work under the guard."""
    return '        if __name__ == "__main__":' + textwrap.indent(source, "    ")


@pytest.fixture(name="start")
def starting(tmp_path):
    """Starts a program that prints the ids of some processes, and returns it and them. None outlives the test."""

    def start(source):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        program = subprocess.Popen([sys.executable, script(tmp_path, PRELUDE + source)], text=True, **pipes, **OWN_JOB)
        stack.callback(program.kill)
        pids = [int(pid) for pid in program.stdout.readline().split()]
        assert pids, program.stderr.read()
        return program, pids

    with contextlib.ExitStack() as stack:
        yield start
