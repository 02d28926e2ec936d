"""Whole programs that use a vector environment, for the tests that signal them or watch them exit."""

import subprocess
import sys

import pytest

from tests.helpers import START_METHODS, script

PRELUDE = """
        import multiprocessing, os, signal, sys, time
        from spacecodec.vector import AsyncVectorEnv
        from tests.envs import *
"""
settings = pytest.mark.parametrize(
    "options",
    [
        *[{"context": method, "num_workers": 2} for method in START_METHODS],
        {"context": "fork", "shared_memory": False},
    ],
    ids=str,
)


def start(tmp_path, source):
    """Start a program that prints the ids of some processes, and return it and them."""
    program = subprocess.Popen(
        [sys.executable, script(tmp_path, PRELUDE + source)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    pids = [int(pid) for pid in program.stdout.readline().split()]
    assert pids, program.stderr.read()
    return program, pids
