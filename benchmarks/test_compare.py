"""The tool that compares two builds."""

import shutil
import subprocess
import sys

import pytest

from benchmarks import compare
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("ratios", "status"),
    [
        ([1.04], 0),
        ([1.5, 1.0, 1.0], 0),
        ([1.07] * compare.MOST_TRIES, 0),
        ([1.2, 1.2, 0.9, 1.2, 1.0, 1.2, 1.2], 0),
        ([1.2, 1.0, 1.2, 1.08, 1.2, 1.2, 1.3], 1),
    ],
)
def test_a_suspect_is_tried_again_and_fails_only_if_its_tries_agree(ratios, status):
    upcoming = {"file::steady": [0.99], "file::other": list(ratios)}
    tries = compare.investigate(lambda cases: {case: upcoming[case].pop(0) for case in cases}, list(upcoming))
    assert tries == {"file::steady": [0.99], "file::other": ratios}
    assert compare.verdict(tries) == status


def compared_with(saved, change):
    """The comparison of one case with a copy of the package, to which the code `change` has been added."""
    package = shutil.copytree(ROOT / "spacecodec", saved / "spacecodec")
    with (package / "__init__.py").open("a") as file:
        file.write(change)
    command = [sys.executable, "-m", "benchmarks.compare", saved, "-k", "test_write and box"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_each_build_is_the_one_that_is_timed(tmp_path):
    result = compared_with(tmp_path, "once = write\nwrite = lambda *args: [once(*args) for _ in range(50)]\n")
    (line,) = [line for line in result.stdout.splitlines() if line.startswith("test_write[box]")]
    assert result.returncode == 0
    assert float(line.split()[1]) < 0.5


def test_a_build_that_gives_a_wrong_result_fails_the_comparison(tmp_path):
    result = compared_with(tmp_path, "write = lambda *args: None\n")
    assert result.returncode == 1
    assert f"did not pass on {tmp_path}" in result.stderr
