"""What is particular to `num_workers=0`. The contract and the state machine cover the rest."""

import bdb
import cProfile
import gc
import pstats
import signal
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import ClosedEnvironmentError

from spacecodec import EncodeError, WorkerError
from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, Counter, Gate, PointSpace, Sampler, Scripted, counters, fail
from tests.helpers import assert_same, run_python, script, shown, wait_until
from tests.systems import open_handles
from tests.vector.conftest import factory


@pytest.fixture
def make():
    with factory(AsyncVectorEnv, num_workers=0) as make:
        yield make


class Unpicklable:
    def __reduce_ex__(self, protocol):
        raise TypeError("this must not be pickled")


class Tally:
    def __init__(self):
        self.count = 0


@dataclass
class State:
    position: np.ndarray = field(default_factory=lambda: np.zeros(2))


def interrupt():
    signal.raise_signal(signal.SIGINT)


def test_the_environments_are_these_very_objects_in_this_thread(make):
    made, seen = [Counter(label) for label in range(2)], []
    envs = make([lambda env=env: env for env in made])
    assert envs.apply(lambda env: env) == tuple(made)
    envs.apply(lambda env: seen.append(threading.get_ident()))
    assert seen == [threading.get_ident()] * 2
    assert (envs.processes, envs.shared_memory) == ([], False)


def test_a_profiler_sees_the_steps(make):
    envs = make(counters(3))
    envs.reset()
    with cProfile.Profile() as profile:
        envs.step([0, 0, 0])
    calls = {(file, name): counts[0] for (file, _, name), counts in pstats.Stats(profile).stats.items()}
    assert calls[Counter.step.__code__.co_filename, "step"] == 3


@pytest.mark.parametrize("odd", [Unpicklable(), threading.Lock(), (each for each in ())], ids=type)
def test_what_cannot_be_pickled_goes_everywhere_as_itself(make, odd):
    def env_fn():
        env = Scripted(spaces.Tuple([PointSpace()]), obs=(odd,), terminated=True, info={"odd": odd, "list": [odd]})
        env.action_space, env.metadata = PointSpace(), {"odd": odd}
        return env

    envs = make([env_fn] * 2, autoreset_mode="Disabled")
    envs.reset()
    observations, *_, infos = envs.step((odd, odd))
    assert (observations, infos["odd"].tolist(), infos["list"][1]) == (((odd, odd),), [odd, odd], [odd])
    assert (envs.metadata["odd"], envs.observations) == (odd, observations)
    envs = make(counters(2))
    envs.reset(options={"odd": odd})
    envs.set_attr("note", odd)
    assert envs.get_attr("last_options") == ({"odd": odd},) * 2
    assert envs.get_attr("note") == envs.apply(lambda env, given: given, odd) == (odd, odd)


def test_an_object_that_an_environment_reuses_is_kept_as_it_was(make):
    tally = Tally()

    def count():
        tally.count += 1
        return tally

    env_fn = partial(Scripted, spaces.Tuple([PointSpace()]), obs=lambda: (count(),), info={"tally": [tally, print]})
    envs = make([env_fn] * 2)
    envs.reset()
    results = [envs.step([0, 0]) for _ in range(12)]
    expected = [[step, step + 1] for step in range(1, 24, 2)]
    assert [[each.count for each in result[0][0]] for result in results] == expected
    assert [[each.count for each, _ in result[4]["tally"]] for result in results] == expected
    results[-1][0][0][0].count = -1
    assert envs.observations[0][0].count == 23


def test_each_environment_gets_options_of_its_own(make):
    envs, options = make(counters(2)), {"tally": Tally()}
    envs.reset(options=options)
    envs.apply(lambda env: setattr(env.last_options["tally"], "count", 1), env_ids=[0])
    assert [own["tally"].count for own in (options, *envs.get_attr("last_options"))] == [0, 1, 0]


def test_a_call_copies_data_and_passes_other_objects_as_themselves(make):
    envs, tally = make(counters(2)), Tally()
    envs.reset(seed=0)
    envs.set_attr("note", {"state": State(), "tally": tally})
    saved = envs.get_attr("note")
    envs.apply(lambda env: env.note["state"].position.fill(1), env_ids=[0])
    assert [note["state"].position[0] for note in saved + envs.get_attr("note")] == [0, 0, 1, 0]
    assert all(note["tally"] is tally for note in saved)
    assert envs.np_random[0].random() == envs.np_random[0].random()


def test_nothing_keeps_an_object_of_an_earlier_step(make):
    envs = make([partial(Scripted, info=lambda: {"odd": Unpicklable()})])
    envs.reset()
    reference = weakref.ref(envs.step([0])[4]["odd"][0])
    envs.step([0])
    assert reference() is None


def test_the_callers_spaces_are_not_the_environments(make):
    envs, other = (make([partial(Sampler, spaces.Box(0, 1, (2,)))]) for _ in range(2))
    assert_same(envs.reset(seed=1), other.reset(seed=1))
    envs.single_observation_space.sample()
    assert_same(envs.step([0]), other.step([0]))


@pytest.mark.parametrize("method", ["init", "reset", "step"])
def test_an_exception_is_the_very_object_with_its_frames_and_its_cause(make, method):
    error, cause = RuntimeError(Unpicklable()), ValueError()

    def trap():
        secret = 42  # noqa: F841
        raise error from cause

    with pytest.raises(RuntimeError) as caught:  # noqa: PT012
        envs = make([Counter, partial(Counter, traps={method: trap})])
        envs.reset()
        envs.step([0, 0])
    *_, (innermost, _) = traceback.walk_tb(caught.value.__traceback__)
    assert (caught.value, caught.value.__cause__, innermost.f_locals["secret"]) == (error, cause, 42)
    assert "Raised in environment 1." in shown(error)


def test_a_failed_step_keeps_nothing_of_its_info(make):
    references = []

    def info():
        references.append(weakref.ref(odd := Unpicklable()))
        return {"odd": odd}

    envs = make([partial(Scripted, spaces.Box(0, 1, (2,)), obs=np.zeros(3), info=info)])
    with pytest.raises(EncodeError):
        envs.step([0])
    gc.collect()
    assert [reference() for reference in references] == [None]


@pytest.mark.parametrize("trap", [fail, interrupt])
def test_an_exception_does_not_keep_the_vector_environment_alive(trap):
    closed = []

    def use():
        envs = AsyncVectorEnv(counters(1, traps={"reset": trap, "close": lambda: closed.append(1)}), num_workers=0)
        try:
            envs.reset()
        except (KeyError, KeyboardInterrupt):
            return

    gc.disable()
    try:
        use()
        assert closed == [1]
    finally:
        gc.enable()


def quit_debugger():
    raise bdb.BdbQuit


@pytest.mark.parametrize("width", [5, WIDE])
@pytest.mark.parametrize(
    ("trap", "error"), [(interrupt, KeyboardInterrupt), (sys.exit, SystemExit), (quit_debugger, bdb.BdbQuit)]
)
def test_an_interruption_does_not_wait_for_the_others_and_reset_carries_on(make, trap, error, width):
    envs = make(counters(3, width=width), copy=False)
    envs.reset()
    envs.call_each("arm", [("step", trap)], env_ids=[1])
    with pytest.raises(error):
        envs.step([1, 1, 1])
    assert envs.reset(options={"reset_mask": np.array([False, True, True])})[0][:, 1].tolist() == [1, 2, 2]
    assert envs.recv().observations[:, :3].tolist() == [[0, 1, 1]]
    assert envs.step([1, 1, 1])[0][:, 2].tolist() == [2, 1, 1]
    with pytest.raises(error):
        envs.call("run", trap)
    envs.step_async([1, 1, 1])
    assert envs.step_wait(timeout=0)[0][:, 2].tolist() == [3, 2, 2]


def test_a_step_after_an_interrupted_call_runs_at_once(make):
    env = Counter()
    envs = make([lambda: env])
    with pytest.raises(KeyboardInterrupt):
        envs.call("run", interrupt)
    envs.send([0])
    assert (env.steps, envs.recv().env_ids.tolist()) == (1, [0])


def test_an_interrupted_step_has_no_result(make):
    envs = make(counters(4))
    envs.reset()
    envs.step([7, 7, 7, 7])
    envs.call_each("arm", [("step", interrupt)], env_ids=[1])
    with pytest.raises(KeyboardInterrupt):
        envs.send([1, 1, 1, 1], [3, 0, 1, 2])
    with pytest.raises(WorkerError, match=r"Environments \[1, 2\] were interrupted") as caught:
        envs.step_wait()
    assert caught.value.env_ids == (1, 2)
    assert envs.recv().observations[:, [0, 2, 3]].tolist() == [[0, 2, 1], [3, 2, 1]]
    assert envs.get_attr("steps") == (2, 1, 1, 2)


def test_what_was_sent_is_ready_at_once_in_the_order_of_sending(make):
    envs = make(counters(3), max_concurrency=1)
    envs.send_reset([2, 0])
    envs.send_reset([1])
    assert envs.ready_ids.tolist() == [0, 1, 2]
    assert envs.recv(2, timeout=0).env_ids.tolist() == [2, 0]
    envs.send([0], [0])
    envs.reset_async()
    assert envs.reset_wait(timeout=0)[0][:, 1].tolist() == [2, 2, 2]


def test_an_environment_cannot_use_the_vector_environment_that_is_calling_it(make):
    envs = make(counters(1))
    with pytest.raises(RuntimeError, match="`step_async` was called during `apply`"):
        envs.apply(lambda env: envs.step([0]))


def test_a_debugger_can_see_what_is_pending_from_inside_a_step(make):
    seen = []
    envs = make(counters(2, traps={"step": lambda: seen.append((envs.pending_ids.tolist(), envs.step_seconds > 0))}))
    envs.reset()
    envs.step([0, 0])
    assert_same(seen, [([0, 1], np.array([False, False])), ([0, 1], np.array([True, False]))])


@pytest.mark.filterwarnings("ignore:Calling `close` while waiting")
def test_closing_from_inside_a_step_waits_for_that_one_and_begins_no_other(make):
    log = []
    traps = {"step": lambda: (envs.close(), log.append("stepped")), "close": lambda: log.append("closed")}
    envs = make(counters(2, traps=traps))
    envs.reset()
    with pytest.raises(ClosedEnvironmentError):
        envs.step([0, 0])
    assert log == ["stepped", "closed", "closed"]


@pytest.mark.filterwarnings("ignore:Calling `close` while waiting")
@pytest.mark.parametrize("is_stuck", [False, True])
def test_closing_during_another_threads_step_closes_all_that_it_can_before_it_returns(make, tmp_path, is_stuck):
    gate, closed = Gate(tmp_path), []
    envs = make([partial(Counter, traps={"step": gate, "close": partial(closed.append, i)}) for i in range(2)])
    envs.reset()
    with ThreadPoolExecutor() as pool:
        step = pool.submit(envs.step, [0, 0])
        wait_until(gate.is_reached)
        if is_stuck:
            with pytest.warns(RuntimeWarning, match=r"Environments \[0\]"):
                envs.close()
        else:
            pool.submit(lambda: (wait_until(lambda: envs._engine.closed), gate.open()))
            envs.close(timeout=60)
        seen = list(closed)
        gate.open()
    assert (seen, sorted(closed)) == ([1] if is_stuck else [0, 1], [0, 1])
    assert isinstance(step.exception(), ClosedEnvironmentError)


@pytest.mark.parametrize("trap", [fail, sys.exit])
def test_a_close_that_raises_does_not_spare_the_others(make, trap, capsys):
    closed = []
    envs = make([partial(Counter, traps={"close": close}) for close in (trap, lambda: closed.append(1))])
    if trap is fail:
        envs.close()
        assert "the simulator broke" in capsys.readouterr().err
    else:
        with pytest.raises(SystemExit):
            envs.close()
    assert (closed, envs.closed) == ([1], True)


def test_terminate_gives_the_environments_no_time(make):
    closed = []
    make(counters(1, traps={"close": lambda: closed.append(1)})).close(terminate=True)
    assert closed == []


def test_a_failed_constructor_closes_those_before_it(make):
    closed = []
    with pytest.raises(KeyError):
        make([partial(Counter, traps={"close": lambda: closed.append(1)}), fail])
    assert closed == [1]


def test_close_lets_go_of_the_environments_and_every_descriptor():
    gc.collect()
    before = open_handles()
    with AsyncVectorEnv(counters(2, width=WIDE), num_workers=0) as envs:
        envs.reset()
        references = envs.apply(weakref.ref)
    assert ([reference() for reference in references], open_handles()) == ([None, None], before)


def test_a_script_needs_no_guard_and_its_environments_are_closed_at_exit(tmp_path):
    source = """
        from spacecodec.vector import AsyncVectorEnv
        from tests.envs import counters
        envs = AsyncVectorEnv(counters(2, traps={"close": lambda: print("closed")}), context="spawn", num_workers=0)
        envs.reset()
    """
    assert run_python(script(tmp_path, source)).stdout == "closed\nclosed\n"
