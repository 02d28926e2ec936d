import os
import subprocess
import sys
import textwrap
import time
import traceback
from pathlib import Path

import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.vector import utils

from tests.systems import WINDOWS

ROOT = Path(__file__).parent.parent
SANITIZED = "asan" in os.environ.get("LD_PRELOAD", "")
DEPTH = os.environ.get("SPACECODEC_DEPTH", "brief")
"""How many of the cases and repetitions run. docs/checks.md describes each depth."""
assert DEPTH in ("sample", "brief", "full"), DEPTH
ROUNDS = 10 if WINDOWS and DEPTH == "full" else 1
in_rounds = pytest.mark.parametrize("turn", range(ROUNDS))
"""Cuts a test that starts hundreds of workers into cases that fit the timeout, where each worker must be spawned."""


def game(*values):
    """Parameters that need one of the packages of games."""
    return pytest.param(*values, marks=pytest.mark.needs("games"))


def times(count):
    """How often to repeat something."""
    return count if DEPTH == "full" else max(count // 10, 3)


def assert_same(actual, expected, path=""):
    """Equal in types, key order, dtypes, shapes and values."""
    assert type(actual) is type(expected), path
    if isinstance(expected, dict):
        assert list(actual) == list(expected), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (tuple, list)):
        assert len(actual) == len(expected), path
        for i, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{i}]")
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        if expected.dtype == object:
            assert_same(list(actual.flat), list(expected.flat), path)
        else:
            assert np.array_equal(actual, expected, equal_nan=expected.dtype.kind == "f"), (path, actual, expected)
    else:
        assert actual == expected, path


def concatenate(space, values):
    return utils.concatenate(space, values, utils.create_empty_array(space, len(values)))


def arrange(space, values, positions):
    """The batch that has the shape of `positions`, and at each place the value at that position."""
    positions = np.asarray(positions)
    if positions.ndim == 0:
        return values[positions]
    if isinstance(space, spaces.Dict):
        return {key: arrange(part, [value[key] for value in values], positions) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(arrange(part, [value[i] for value in values], positions) for i, part in enumerate(space))
    if isinstance(space, (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)):
        return np.array(values, space.dtype).reshape(len(values), *space.shape)[positions]
    return tuple(arrange(space, values, row) for row in positions)


def assert_same_rollout(ours, theirs, steps, tidy=lambda result: result):
    assert_same(tidy(ours.reset(seed=3)), tidy(theirs.reset(seed=3)))
    theirs.action_space.seed(0)
    for _ in range(steps):
        actions = theirs.action_space.sample()
        assert_same(tidy(ours.step(actions)), tidy(theirs.step(actions)))


def shown(error):
    """What Python prints for an exception."""
    return "".join(traceback.format_exception(error))


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.002)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def script(directory, source):
    path = directory / "program.py"
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=110, **options)
    assert result.returncode == 0, result.stderr
    return result


def is_lent(batch):
    return type(batch.base).__name__ == "Region"
