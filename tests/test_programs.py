"""The examples and the manual's code."""

import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, doc_programs, run_python, script


@pytest.mark.parametrize("name", ["custom_vector_env", "meta_learning", "first_ready", "replay_buffer"])
def test_an_example_runs_and_passes_its_own_checks(name):
    assert run_python(ROOT / "examples" / f"{name}.py").stdout


@pytest.mark.parametrize("source", doc_programs(None))
def test_a_code_block_of_the_manual_runs(source, tmp_path):
    assert "Traceback" not in run_python(script(tmp_path, source)).stderr


def test_an_unbuilt_checkout_says_how_to_build(tmp_path):
    shutil.copytree(ROOT / "spacecodec", tmp_path / "spacecodec", ignore=shutil.ignore_patterns("*.so"))
    result = subprocess.run([sys.executable, "-c", "import spacecodec"], cwd=tmp_path, capture_output=True, text=True)
    assert "make build" in result.stderr


def test_importing_loads_no_framework():
    loaded = run_python("-c", "import sys, spacecodec.vector; print(*sys.modules)").stdout.split()
    assert not {"torch", "jax", "ray", "stable_baselines3"} & set(loaded)
