import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from spacecodec import Codec, allocate, read
from tests.helpers import assert_same, run_python


@pytest.fixture
def cimporter(tmp_path, monkeypatch):
    if Path(__file__).with_name("cimporter.pyd").exists():  # Wine has no compiler, so it comes cross-compiled
        return importlib.import_module("tests.cimporter")
    shutil.copy(Path(__file__).with_name("cimporter.pyx"), tmp_path)
    run_python("-m", "Cython.Build.Cythonize", "-i", "-3", "cimporter.pyx", cwd=tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("cimporter")


def test_another_module_can_cimport_the_codec(cimporter):
    space = spaces.Discrete(99)
    buffer = allocate(space, 4)
    cimporter.fill(space, buffer, 4)
    assert cimporter.reverse(Codec(space), buffer) == 9
    assert read(space, buffer).tolist() == [9, 4, 1, 0]
    with pytest.raises(IndexError):
        cimporter.fill(space, buffer, 5)
    pair = spaces.Dict(a=space, b=space)
    picked, row = cimporter.shuffle(Codec(pair), allocate(pair, (2, 2)))
    assert_same([picked, row], [{"b": np.array([2, 0])}, {"a": np.array([1, 0]), "b": np.array([2, 0])}])
