"""The parts of the manual and the examples that need a framework."""

import re

import pytest

from tests.helpers import ROOT, run_python, script
from tests.manual import doc_programs, undocumented
from tests.wrappers.test_video import frames_of


def test_the_ppo_example_is_evaluated_and_filmed_from_its_checkpoint(tmp_path):
    output = run_python(ROOT / "examples" / "ppo.py", tmp_path).stdout
    mean, steps = re.search(r"Solved.*\nMean return (\S+)\. .* has (\d+) steps", output).groups()
    assert float(mean) > -6  # at random it is about -15
    assert len(frames_of(tmp_path / "env-0-episode-0.mp4")) == int(steps) + 1


def test_the_dqn_example_resumes_and_solves_cartpole():
    assert re.search(r"Killed.*\nResuming at step [1-9].*\nSolved", run_python(ROOT / "examples" / "dqn.py").stdout)


@pytest.mark.parametrize("source", doc_programs("frameworks"))
def test_a_code_block_of_the_manual_runs(source, tmp_path):
    assert "Traceback" not in run_python(script(tmp_path, source)).stderr


@pytest.mark.parametrize("module", ["spacecodec.sb3", "spacecodec.tianshou"])
def test_every_public_name_is_documented(module):
    assert undocumented(module) == []
