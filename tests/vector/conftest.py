import contextlib
import warnings

import pytest

from spacecodec.vector import AsyncVectorEnv
from tests.systems import QUICK, START_METHODS, preload
from tests.vector.programs import starting  # noqa: F401

# Every start method meets both transports, and packing meets both too.
USUAL = {
    "shared": {"context": QUICK},
    "pipes": {"context": QUICK, "shared_memory": False},
    "shared-packed": {"context": QUICK, "num_workers": 2},
    "pipes-packed": {"context": QUICK, "num_workers": 2, "shared_memory": False},
}
IN_PROCESS = {"threads": {"threads": True}, "in-process": {"num_workers": 0}}
OTHER_METHODS = {
    "forkserver-shared": {"context": "forkserver"},
    "forkserver-pipes-packed": {"context": "forkserver", "num_workers": 2, "shared_memory": False},
    "spawn-shared-packed": {"context": "spawn", "num_workers": 2},
    "spawn-pipes": {"context": "spawn", "shared_memory": False},
}
SETTINGS = USUAL if START_METHODS == [QUICK] else USUAL | OTHER_METHODS

preload("pytest", "spacecodec.vector", "tests.envs")


@contextlib.contextmanager
def factory(cls, **defaults):
    """Yields a function that makes vector environments, and closes them all afterwards."""
    made = []

    def make(env_fns, **options):
        made.append(cls(env_fns, **{**defaults, **options}))
        return made[-1]

    try:
        yield make
    finally:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for envs in made:
                envs.close(terminate=True)


@pytest.fixture(params=USUAL)
def make(request):
    """Both transports, packed and not."""
    with factory(AsyncVectorEnv, **SETTINGS[request.param]) as make:
        yield make


@pytest.fixture(params=[*USUAL, *IN_PROCESS])
def make_both(request):
    """The same, and also in threads and without workers."""
    with factory(AsyncVectorEnv, **(USUAL | IN_PROCESS)[request.param]) as make:
        yield make


@pytest.fixture(params=SETTINGS)
def make_any(request):
    """The same under every start method."""
    with factory(AsyncVectorEnv, **SETTINGS[request.param]) as make:
        yield make
