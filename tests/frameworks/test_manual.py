"""The parts of the manual and the examples that need a framework."""

import re

import pytest

from tests.helpers import ROOT, run_python, script
from tests.manual import doc_programs, undocumented


def test_the_ppo_example_solves_cartpole():
    assert "Solved" in run_python(ROOT / "examples" / "ppo.py").stdout


def test_the_dqn_example_resumes_and_solves_cartpole():
    assert re.search(r"Killed.*\nResuming at step [1-9].*\nSolved", run_python(ROOT / "examples" / "dqn.py").stdout)


@pytest.mark.parametrize("source", doc_programs("frameworks"))
def test_a_code_block_of_the_manual_runs(source, tmp_path):
    assert "Traceback" not in run_python(script(tmp_path, source)).stderr


@pytest.mark.parametrize("module", ["spacecodec.sb3", "spacecodec.tianshou"])
def test_every_public_name_is_documented(module):
    assert undocumented(module) == []
