"""The manual's lines for other trainers. `make test-trainers` runs these, in an environment of their own."""

import os

import pytest

from tests.helpers import run_python, script
from tests.manual import doc_programs


@pytest.mark.parametrize("source", doc_programs("trainers"))
def test_a_recipe_of_the_manual_runs(source, tmp_path):
    assert os.environ.get("SPACECODEC_LOCAL_RAY"), "RLlib starts Ray, so run this under scripts/with-local-ray"
    if "lerobot" in source:
        pytest.importorskip("lerobot")
    errors = run_python(script(tmp_path, source), cwd=tmp_path).stderr
    assert "Traceback" not in errors
    assert "excepthook" not in errors
