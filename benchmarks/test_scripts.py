"""The scripts must keep running. Only an untimed run checks them."""

import json

import pytest

from benchmarks import compare
from tests.helpers import ROOT, run_python


@pytest.fixture(autouse=True)
def only_untimed(request):
    if not request.config.getoption("benchmark_disable"):
        pytest.skip("runs with --benchmark-disable")


def test_scenarios():
    assert "SubprocVecEnv" in run_python("-m", "benchmarks.scenarios", "--once", cwd=ROOT).stdout


def test_peers():
    assert "best Python peer" in run_python("-m", "benchmarks.peers", "--once", "cartpole-8", cwd=ROOT).stdout


@pytest.mark.parametrize(("latest", "status"), [({"a": 9}, 0), ({"a": 5}, 1), ({"b": 10}, 1)])
def test_compare_fails_for_a_slower_or_missing_case(tmp_path, latest, status):
    for name, speedups in {"saved": {"a": 10}, "latest": latest}.items():
        cases = [{"group": case, "extra_info": {"speedup": speedup}} for case, speedup in speedups.items()]
        (tmp_path / name).write_text(json.dumps({"benchmarks": cases}))
    assert compare.main(tmp_path / "saved", tmp_path / "latest") == status
