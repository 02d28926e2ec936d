"""The scripts must keep running. `make bench-check` sees to that."""

import pytest

from benchmarks.scenarios import Scenarios
from tests.helpers import ROOT, run_python

NAMES = [name for name in vars(Scenarios) if name[0] != "_" and name != "sb3"]


@pytest.mark.parametrize("quarter", range(4))
def test_scenarios(quarter):
    """In parts, as all together come near the timeout. Each ends with the one whose output we look for."""
    names = [*NAMES[quarter::4], "sb3"]
    assert "SubprocVecEnv" in run_python("-m", "benchmarks.scenarios", "--once", *names, cwd=ROOT).stdout


def test_peers():
    assert "best Python peer" in run_python("-m", "benchmarks.peers", "--once", "cartpole-8", cwd=ROOT).stdout


def test_peers_on_a_batched_simulator():
    assert "spacecodec auto" in run_python("-m", "benchmarks.peers", "--once", "batched-32768", cwd=ROOT).stdout


def test_replay_peers():
    output = run_python("-m", "benchmarks.replay_peers", "--once", "box", "filling", cwd=ROOT).stdout
    assert "Stable-Baselines3" in output
    assert "first filling with atari" in output
