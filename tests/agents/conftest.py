import pytest

from spacecodec.pettingzoo import ParallelVectorEnv
from tests.vector.conftest import SETTINGS, USUAL, factory


@pytest.fixture(params=USUAL)
def make(request):
    """Both transports, packed and not."""
    with factory(ParallelVectorEnv, **SETTINGS[request.param]) as make:
        yield make


@pytest.fixture(params=[*USUAL, "in-process"])
def make_both(request):
    """The same, and also without workers."""
    with factory(ParallelVectorEnv, **SETTINGS.get(request.param, {"num_workers": 0})) as make:
        yield make
