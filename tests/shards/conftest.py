import pytest

from spacecodec.vector import ConcatVectorEnv
from tests.vector.conftest import IN_PROCESS, SETTINGS, USUAL, factory


@pytest.fixture(params=USUAL)
def make(request):
    """Both transports, packed and not."""
    with factory(ConcatVectorEnv, **SETTINGS[request.param]) as make:
        yield make


@pytest.fixture(params=[*USUAL, *IN_PROCESS])
def make_both(request):
    """The same, and also in threads and without workers."""
    with factory(ConcatVectorEnv, **(USUAL | IN_PROCESS)[request.param]) as make:
        yield make


@pytest.fixture(params=SETTINGS)
def make_any(request):
    """The same under every start method."""
    with factory(ConcatVectorEnv, **SETTINGS[request.param]) as make:
        yield make
