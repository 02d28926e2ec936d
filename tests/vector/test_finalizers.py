"""Python swallows a Ctrl-C that strikes in a finalizer, so dropping a closed vector environment must run none."""

import gc
import signal
import sys
from functools import partial

import pytest
from gymnasium import spaces

import spacecodec
from spacecodec import wrappers
from spacecodec._engine import launch
from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, Counter, counters
from tests.helpers import ROUNDS, in_rounds, times
from tests.systems import ALARM, QUICK, open_handles, set_alarm, signal_self
from tests.vector.conftest import SETTINGS

pytestmark = pytest.mark.timeout(method="thread")  # the timer's signal is in use here
settings = pytest.mark.parametrize("setting", [*SETTINGS, "in-process"])


def options(setting):
    return SETTINGS.get(setting, {"num_workers": 0})


def python_run_by_dropping(holder):
    called = []
    gc.collect()
    sys.setprofile(lambda frame, event, _: called.append(frame.f_code) if event == "call" else None)
    try:
        holder.clear()
        gc.collect()
    finally:
        sys.setprofile(None)
    return [code for code in called if "hypothesis" not in code.co_filename]  # which times the collections


@settings
def test_dropping_a_closed_one_runs_no_python_code(setting):
    holder = [wrappers.RecordEpisodeStatistics(AsyncVectorEnv(counters(2, width=WIDE), **options(setting)))]
    holder.append(holder[0].reset())
    holder[0].close()
    assert python_run_by_dropping(holder) == []


def test_dropping_a_buffer_runs_none_either():
    assert python_run_by_dropping([spacecodec.allocate(spaces.Discrete(2), 1)]) == []


def test_a_ctrl_c_while_a_dropped_one_closes_is_raised_afterwards():
    envs = AsyncVectorEnv([partial(Counter, traps={"close": partial(signal_self, signal.SIGINT)})], num_workers=0)
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        del envs
        options("shared")  # any Python code


@settings
def test_a_ctrl_c_at_the_end_of_the_constructor_closes_everything_once(setting, monkeypatch):
    def interrupted(*arguments):
        made.append(make_engine(*arguments))
        raise KeyboardInterrupt

    AsyncVectorEnv(counters(1), **options(setting)).close()  # multiprocessing's helpers start
    made, make_engine, unraisable, before = [], launch.Engine, [], open_handles()
    monkeypatch.setattr(launch, "Engine", interrupted)
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    with pytest.raises(KeyboardInterrupt):
        AsyncVectorEnv(counters(2), **options(setting))
    made.clear()
    gc.collect()
    assert unraisable == []
    assert open_handles() <= before


@in_rounds
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_ctrl_c_is_lost_in_a_loop_that_opens_and_closes(turn, monkeypatch):
    def live():
        with wrappers.ClipReward(AsyncVectorEnv(counters(2), context=QUICK), -1, 1) as envs:
            envs.reset()

    live()
    unraisable, before = [], signal.signal(ALARM, lambda *_: signal.getsignal(signal.SIGINT)(signal.SIGINT, None))
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    try:
        for number in range(turn, times(300), ROUNDS):
            with pytest.raises(KeyboardInterrupt):  # noqa: PT012
                set_alarm(0.001 + number * 0.0037 % 0.1)
                while not unraisable:
                    live()
    finally:
        signal.signal(ALARM, before)
    assert unraisable == []
