import pytest

from spacecodec.pettingzoo import ParallelVectorEnv
from tests.vector.conftest import IN_PROCESS, SETTINGS, USUAL, factory


@pytest.fixture(params=USUAL)
def make(request):
    """Both transports, packed and not."""
    with factory(ParallelVectorEnv, **SETTINGS[request.param]) as make:
        yield make


@pytest.fixture(params=[*USUAL, *IN_PROCESS])
def make_both(request):
    """The same, and also in threads and without workers."""
    with factory(ParallelVectorEnv, **(USUAL | IN_PROCESS)[request.param]) as make:
        yield make
