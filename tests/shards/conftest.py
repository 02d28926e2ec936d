import pytest

from spacecodec.vector import ConcatVectorEnv
from tests.vector.conftest import SETTINGS, USUAL, factory


@pytest.fixture(params=USUAL)
def make(request):
    """Both transports, packed and not."""
    with factory(ConcatVectorEnv, **SETTINGS[request.param]) as make:
        yield make


@pytest.fixture(params=[*USUAL, "in-process"])
def make_both(request):
    """The same, and also without workers."""
    with factory(ConcatVectorEnv, **SETTINGS.get(request.param, {"num_workers": 0})) as make:
        yield make


@pytest.fixture(params=SETTINGS)
def make_any(request):
    """The same under every start method."""
    with factory(ConcatVectorEnv, **SETTINGS[request.param]) as make:
        yield make
