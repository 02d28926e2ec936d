import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from spacecodec import Codec, allocate, read
from tests.helpers import assert_same, run_python


def test_another_module_can_cimport_the_codec(tmp_path, monkeypatch):
    shutil.copy(Path(__file__).with_name("cimporter.pyx"), tmp_path)
    run_python("-m", "Cython.Build.Cythonize", "-i", "-3", "cimporter.pyx", cwd=tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    cimporter = importlib.import_module("cimporter")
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
