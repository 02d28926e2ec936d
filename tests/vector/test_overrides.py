"""A subclass's methods are called as Gymnasium's class calls them. Also fails when one of its private names moves."""

import gc
import inspect
import multiprocessing
import re
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from spacecodec._engine.parent.engine import Engine
from spacecodec.vector import AsyncVectorEnv
from spacecodec.vector.base.overrides import HOOKS
from tests.envs import Counter, Gate, Sampler, counters, fail
from tests.helpers import assert_same_rollout, run_python, script
from tests.systems import QUICK
from tests.vector.conftest import factory

THEIRS = gymnasium.vector.AsyncVectorEnv
METHODS = sorted(set(re.findall(r"self\.(\w+)\(", inspect.getsource(THEIRS))))


@pytest.fixture(params=[THEIRS, AsyncVectorEnv], ids=["gymnasium", "ours"])
def base(request):
    return request.param


def spy(base, log, names):
    def spying(name):
        def method(self, *args, **kwargs):
            log.append(name)
            return getattr(base, name)(self, *args, **kwargs)

        return method

    return type("Spy", (base,), {name: spying(name) for name in names})


def test_the_private_methods_are_those_that_we_know():
    assert {name for name in METHODS if name.startswith("_")} == {*HOOKS, "_check_spaces"}


@pytest.mark.parametrize(
    "use",
    [
        lambda envs: envs.reset(),
        lambda envs: envs.step([0, 0]),
        lambda envs: envs.get_attr("label"),
        lambda envs: envs.set_attr("note", 1),
        lambda envs: envs.render(),
        lambda envs: envs.np_random_seed,
        lambda envs: envs.close(),
    ],
)
def test_each_call_reaches_the_methods_that_gymnasiums_reaches(use):
    logs = [], []
    for base, log in zip((THEIRS, AsyncVectorEnv), logs, strict=True):
        with factory(spy(base, log, METHODS), context=QUICK) as make:
            envs = make(counters(2))
            assert "_check_spaces" in log
            envs.reset()
            log.clear()
            use(envs)
            reached = set(log)
        log[:] = sorted(reached)
    assert logs[0] == logs[1] != []


class ListsInfos:
    def _add_info(self, infos, info, env_id):
        infos.setdefault("keys", np.empty(self.num_envs, object))[env_id] = sorted(info)
        return super()._add_info(infos, info, env_id)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_add_info_shapes_the_infos(mode):
    env_fns = [partial(gymnasium.make, "FrozenLake-v1", is_slippery=False)] * 3
    ours, theirs = [type("Listing", (ListsInfos, base), {}) for base in (AsyncVectorEnv, THEIRS)]
    with factory(ours, autoreset_mode=mode) as make_ours, factory(theirs, autoreset_mode=mode) as make_theirs:
        assert_same_rollout(make_ours(env_fns), make_theirs(env_fns), 40)


def test_add_info_sees_ids_in_a_partial_reset_and_in_recv(make_both):
    envs = make_both(counters(3))
    envs._add_info = lambda infos, info, env_id: {"seen": [*infos.get("seen", []), (env_id, sorted(info))]}
    infos = envs.reset(options={"reset_mask": np.array([False, True, False])})[1]
    assert infos == {"seen": [(0, []), (1, ["episode_number"]), (2, [])]}
    envs._add_info = partial(gymnasium.vector.VectorEnv._add_info, envs)
    envs.step([0, 0, 0])
    envs.send([0], [2])
    assert {key: value.tolist() for key, value in envs.recv().infos.items()} == {"steps": [2], "_steps": [True]}


def test_check_spaces_can_be_turned_off(base):
    env_fns = [partial(Sampler, spaces.Discrete(2), spaces.Discrete(n)) for n in (2, 3)]
    with factory(type("Lenient", (base,), {"_check_spaces": lambda self: None}), context=QUICK) as make:
        assert make(env_fns).reset()[0].shape == (2,)


def test_the_poll_can_impose_a_timeout(base, tmp_path):
    class Impatient(base):
        def _poll_pipe_envs(self, timeout=None):
            return super()._poll_pipe_envs(0.05 if self.is_impatient else timeout)

    with factory(Impatient, context=QUICK) as make:
        envs = make(counters(2, traps={"step": Gate(tmp_path)}))
        envs.is_impatient = False
        envs.reset()
        envs.is_impatient = True
        with pytest.raises(multiprocessing.TimeoutError, match="timed out"):
            envs.step([0, 0])


def test_raise_if_errors_sees_who_failed_and_may_raise_another_error(base):
    class Translating(base):
        def _raise_if_errors(self, successes):
            try:
                super()._raise_if_errors(successes)
            except KeyError as error:
                raise OSError(list(successes)) from error

    with factory(Translating, context=QUICK) as make:
        envs = make([Counter, partial(Counter, traps={"step": fail})])
        envs.reset()
        with pytest.raises(OSError, match=r"\[True, False\]"):
            envs.step([0, 0])


@pytest.mark.parametrize("name", ["close", "close_extras"])
def test_collection_calls_a_subclasss_close(base, name):
    log = []
    spy(base, log, [name])(counters(1), context=QUICK)
    assert log == [name]


def test_a_subclass_that_overrides_no_private_method_keeps_the_bare_engine():
    with spy(AsyncVectorEnv, [], ["step_wait"])(counters(1)) as envs:
        assert type(envs._engine) is Engine


def test_a_subclasss_close_may_use_the_environments_when_it_is_collected_in_a_cycle():
    labels = []

    class Reporting(ListsInfos, AsyncVectorEnv):
        def close_extras(self, **options):
            labels.append(self.get_attr("label"))
            super().close_extras(**options)

    envs = Reporting(counters(1), context=QUICK)
    envs.itself = envs
    del envs
    gc.collect()
    assert labels == [(0,)]


@pytest.mark.parametrize("module", ["gymnasium.vector", "spacecodec.vector"])
def test_exit_calls_a_subclasss_close(tmp_path, module):
    source = f"""
        from {module} import AsyncVectorEnv
        from tests.envs import counters
        from tests.systems import QUICK
        class Loud(AsyncVectorEnv):
            def close_extras(self, **options):
                print("closing")
                super().close_extras(**options)
        if __name__ == "__main__":
            envs = Loud(counters(1), context=QUICK)
    """
    assert run_python(script(tmp_path, source)).stdout == "closing\n"


def test_a_patch_of_add_info_can_be_undone(base):
    with factory(base, context=QUICK) as make:
        envs = make(counters(2))
        original, envs._add_info = envs._add_info, lambda *_: {}
        assert envs.reset()[1] == {}
        envs._add_info = original
        assert envs.step([0, 0])[4]["steps"].tolist() == [1, 1]
