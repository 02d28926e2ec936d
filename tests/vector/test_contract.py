import inspect
import os

import gymnasium
import pytest

from spacecodec.vector import AsyncVectorEnv
from tests.envs import Counter, counters
from tests.vector.conftest import factory
from tests.vector.contract import (
    ConcurrentContract,
    GymnasiumContract,
    SpacecodecContract,
    WaitingContract,
    WorkersContract,
)

THEIRS = gymnasium.vector.AsyncVectorEnv


class TestGymnasium(GymnasiumContract, WaitingContract):
    @pytest.fixture
    def make(self):
        with factory(THEIRS) as make:
            yield make


class TestOurs(WorkersContract):
    @pytest.fixture
    def make(self, make_any):
        return make_any


class TestOursInThreads(ConcurrentContract):
    @pytest.fixture(params=[None, 2])
    def make(self, request):
        with factory(AsyncVectorEnv, threads=True, num_workers=request.param) as make:
            yield make


class TestInProcess(SpacecodecContract):
    @pytest.fixture
    def make(self):
        with factory(AsyncVectorEnv, num_workers=0) as make:
            yield make


def test_gymnasiums_class_is_a_direct_base_and_none_of_its_code_is_inherited():
    assert THEIRS in AsyncVectorEnv.__bases__
    names = [name for name in vars(THEIRS) if not name.startswith("_")] + ["__init__", "__del__"]
    inherited = [name for name in names if inspect.getattr_static(AsyncVectorEnv, name) is vars(THEIRS)[name]]
    assert len(names) > 10
    assert inherited == []


def test_the_constructor_takes_gymnasiums_parameters_in_order():
    theirs = [(p.name, p.default) for p in inspect.signature(THEIRS).parameters.values()]
    ours = [(p.name, p.default) for p in inspect.signature(AsyncVectorEnv).parameters.values()]
    assert ours[: len(theirs)] == theirs
    assert AsyncVectorEnv[int, int] is AsyncVectorEnv


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"worker": print}, "custom `worker`"),
        ({"num_workers": -1}, "num_workers"),
        ({"num_workers": False}, "num_workers"),
        ({"num_workers": 0, "max_restarts": 1}, "`max_restarts` cannot be used with num_workers=0"),
        ({"num_workers": 0, "step_timeout": 9}, "`step_timeout` cannot be used with num_workers=0"),
        ({"num_workers": 0, "context": "frok"}, "frok"),
        ({"threads": True, "max_restarts": 1}, "`max_restarts=1` cannot be used with threads"),
        ({"threads": True, "step_timeout": 9}, "`step_timeout=9` cannot be used with threads"),
        ({"threads": True, "context": "spawn"}, "`context='spawn'` cannot be used with threads"),
        ({"threads": True, "shared_memory": False}, "`shared_memory=False` cannot be used with threads"),
        ({"num_workers": "all"}, "num_workers"),
        ({"max_restarts": -1}, "max_restarts"),
        ({"step_timeout": 0}, "step_timeout"),
        ({"max_concurrency": 1.5}, "max_concurrency"),
        ({"observation_mode": "any"}, "observation_mode"),
        ({"autoreset_mode": "Never"}, "AutoresetMode"),
        ({"env_fns": []}, "empty"),
        ({"env_fns": [Counter()]}, "must be a function"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AsyncVectorEnv(**{"env_fns": counters(2), **options})


def test_with_closes_and_the_attributes_are_there():
    with AsyncVectorEnv(counters(5), num_workers=3, autoreset_mode="Disabled") as envs:
        assert envs.autoreset_mode is gymnasium.vector.AutoresetMode.DISABLED
        assert (envs.shared_memory, envs.copy, envs.context, envs.daemon, envs.worker) == (True, True, None, True, None)
        assert envs.reset()[0].tolist() == envs.observations.tolist()
        pids = [process.pid for process in envs.processes]
        assert envs.call("run", os.getpid) == (pids[0], pids[0], pids[1], pids[1], pids[2])
    assert envs.closed
    assert [process.exitcode for process in envs.processes] == [0, 0, 0]
