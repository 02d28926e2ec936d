"""The scripts must keep running. `make bench-check` sees to that."""

from tests.helpers import ROOT, run_python


def test_scenarios():
    assert "SubprocVecEnv" in run_python("-m", "benchmarks.scenarios", "--once", cwd=ROOT).stdout


def test_peers():
    assert "best Python peer" in run_python("-m", "benchmarks.peers", "--once", "cartpole-8", cwd=ROOT).stdout
