"""Closing loses no work, and says so where it has to."""

import gc
import multiprocessing
import signal
import sys
import threading
import time
import warnings
from functools import partial

import gymnasium
import moviepy
import pytest

from spacecodec._engine.parent import closing
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Counter, Gate, counters, fail, hang, save, save_in_background
from tests.helpers import is_gone, run_python, script, wait_until
from tests.systems import QUICK, SPARE_SIGNAL, WINDOWS, hang_in_compiled_code, press_ctrl_c, signal_self
from tests.vector.programs import PRELUDE, guarded

pytestmark = pytest.mark.filterwarnings("error:Environments", "ignore:Calling `close`")

PAST_GRACE = 1.6


def give_up_on_a_step(envs, gate):
    envs.reset()
    envs.step_async([0] * envs.num_envs)
    wait_until(gate.is_reached)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.01)


def names(directory):
    return sorted(path.stem for path in directory.glob("*.saved"))


@pytest.mark.parametrize("cls", [AsyncVectorEnv, gymnasium.vector.AsyncVectorEnv])
def test_close_waits_for_a_thread_that_is_still_writing(tmp_path, cls):
    def close():
        if multiprocessing.parent_process():  # Gymnasium makes one more in the parent
            save_in_background(tmp_path / "0.saved", 5.5)

    cls([partial(Counter, traps={"close": close})], context=QUICK).close()
    assert names(tmp_path) == ["0"]


def test_a_timeout_gives_a_step_that_was_given_up_all_of_its_time(make, tmp_path):
    gate = Gate(tmp_path)
    envs = make([partial(Counter, traps={"step": gate, "close": partial(save, tmp_path / "0.saved")})])
    give_up_on_a_step(envs, gate)
    threading.Timer(PAST_GRACE, gate.open).start()
    envs.close(timeout=30)
    assert names(tmp_path) == ["0"]


def test_a_step_that_ends_within_the_grace_is_followed_by_a_close_of_any_length(make, tmp_path):
    gate, slowly = Gate(tmp_path), partial(save, tmp_path / "0.saved", PAST_GRACE)
    envs = make([partial(Counter, traps={"step": gate, "close": slowly})])
    give_up_on_a_step(envs, gate)
    threading.Timer(0.1, gate.open).start()
    envs.close()
    assert names(tmp_path) == ["0"]


def test_the_neighbours_of_a_stuck_step_close_properly_and_a_warning_names_it(make, tmp_path):
    gate, saves = Gate(tmp_path), [partial(save_in_background, tmp_path / f"{i}.saved", PAST_GRACE) for i in range(4)]
    traps = [{"step": gate} if i == 1 else {"close": saves[i]} for i in range(4)]
    envs = make([partial(Counter, traps=each) for each in traps])
    give_up_on_a_step(envs, gate)
    with pytest.warns(RuntimeWarning, match=r"Environments \[1\] were stopped by force"):
        envs.close()
    assert names(tmp_path) == ["0", "2", "3"]


def test_a_stuck_step_that_cannot_be_left_ends_its_worker_and_the_warning_names_all_there(tmp_path):
    gate = Gate(tmp_path)

    def in_compiled_code():
        gate.open(), gate()
        if not WINDOWS:
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        hang_in_compiled_code()

    traps = {"step": in_compiled_code}
    envs = AsyncVectorEnv([Counter, partial(Counter, traps=traps), Counter], context=QUICK, num_workers=2)
    give_up_on_a_step(envs, gate)
    with pytest.warns(RuntimeWarning, match=r"Environments \[0, 1\] were"):
        envs.close()
    assert [process.exitcode < 0 for process in envs.processes] == [True, False]


def test_a_timeout_that_runs_out_names_the_environments_and_terminate_does_not():
    env_fns = [Counter, partial(Counter, traps={"close": hang})]
    with pytest.warns(RuntimeWarning, match=r"Environments \[1\] were"):
        AsyncVectorEnv(env_fns, context=QUICK).close(timeout=1)
    envs = AsyncVectorEnv(env_fns, context=QUICK)
    envs.close(terminate=True)
    assert [process.exitcode for process in envs.processes] == [-signal.SIGTERM] * 2


def test_ctrl_c_during_close_forces_the_workers(make, tmp_path):
    gate = Gate(tmp_path)
    envs = make(counters(2, traps={"close": gate}))
    threading.Thread(target=lambda: (wait_until(gate.is_reached), signal_self(signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        envs.close()
    assert envs.closed
    assert all(is_gone(process.pid) for process in envs.processes)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_collection_in_a_cycle_gives_the_environments_time(tmp_path, shared_memory):
    env_fns = [partial(Counter, traps={"close": partial(save, tmp_path / f"{i}.saved", PAST_GRACE)}) for i in range(2)]
    envs = AsyncVectorEnv(env_fns, shared_memory, context=QUICK)
    envs.env_fns[0].owner = envs
    del envs, env_fns
    gc.collect()
    assert names(tmp_path) == ["0", "1"]


def test_collection_has_a_limit_and_warns_at_it(monkeypatch):
    monkeypatch.setattr(closing, "EXIT_SECONDS", 0.5)
    envs = AsyncVectorEnv([partial(Counter, traps={"close": hang})], context=QUICK)
    with pytest.warns(RuntimeWarning, match=r"Environments \[0\] were"):
        del envs


def test_a_failed_constructor_lets_the_others_close(tmp_path):
    slowly = partial(save, tmp_path / "0.saved", PAST_GRACE)
    with pytest.raises(KeyError, match="the simulator broke"):
        AsyncVectorEnv([partial(Counter, traps=each) for each in ({"close": slowly}, {"init": fail})], context=QUICK)
    assert names(tmp_path) == ["0"]


def test_ending_a_worker_that_is_still_importing_loses_nothing_and_is_no_warning(tmp_path):
    source = """
        if multiprocessing.current_process().name.endswith("-1"):
            hang()
        if __name__ == "__main__":
            try:
                AsyncVectorEnv(counters(2, traps={"init": fail}), context="spawn", num_workers=2)
            except KeyError as error:
                print(error, multiprocessing.active_children())
    """
    result = run_python(script(tmp_path, PRELUDE + source))
    assert (result.stdout, result.stderr) == ("'the simulator broke' []\n", "")


def test_a_worker_that_quits_by_itself_closes_first(tmp_path):
    traps = {"step": sys.exit, "close": partial(save, tmp_path / "0.saved", PAST_GRACE)}
    with AsyncVectorEnv([partial(Counter, traps=traps)], context=QUICK, max_restarts=1) as envs:
        envs.reset()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            envs.step([0])
        assert names(tmp_path) == ["0"]
        envs.close(terminate=True)


def test_leaving_the_script_finishes_a_video(tmp_path):
    source = """
        import gymnasium
        class SlowEncoder(gymnasium.wrappers.RecordVideo):
            def stop_recording(self):
                time.sleep(1.5)
                super().stop_recording()
        envs = AsyncVectorEnv([lambda: SlowEncoder(Counter(), "videos", lambda _: True)], context=QUICK)
        envs.reset()
        for _ in range(19):
            envs.step([0])
    """
    assert run_python(script(tmp_path, PRELUDE + guarded(source)), cwd=tmp_path).stderr == ""
    video = moviepy.VideoFileClip(next(tmp_path.glob("videos/*.mp4")))
    assert video.duration == 20 / Counter.metadata["render_fps"]
    video.close()


def test_ctrl_c_and_then_exit_lets_the_others_save(start, tmp_path):
    program, _ = start(
        guarded(f"""
        from pathlib import Path
        here = Path({str(tmp_path)!r})
        traps = [{{"step": Gate(here)}}, {{"close": partial(save, here / "1.saved", {PAST_GRACE})}}]
        envs = AsyncVectorEnv([partial(Counter, traps=each) for each in traps], context=QUICK)
        envs.reset()
        print(os.getpid(), flush=True)
        envs.step([0, 0])
        """),
    )
    wait_until(Gate(tmp_path).is_reached)
    started = time.monotonic()
    press_ctrl_c(program.pid)
    assert "Environments [0] were stopped by force" in program.communicate(timeout=60)[1]
    assert time.monotonic() - started < closing.EXIT_SECONDS
    assert names(tmp_path) == ["1"]


def test_a_stuck_thread_and_a_stuck_close_cost_the_neighbours_nothing_and_do_not_hang(tmp_path):
    gate = Gate(tmp_path)
    stuck = {"step": lambda: (threading.Thread(target=hang).start(), gate()), "close": hang}
    saving = {"close": partial(save_in_background, tmp_path / "0.saved", PAST_GRACE)}
    envs = AsyncVectorEnv([partial(Counter, traps=each) for each in (saving, stuck)], context=QUICK, num_workers=1)
    give_up_on_a_step(envs, gate)
    with pytest.warns(RuntimeWarning, match="by force"):
        envs.close()
    assert names(tmp_path) == ["0"]


def test_a_closing_worker_starts_no_further_step(make, tmp_path):
    gate = Gate(tmp_path)
    envs = make([partial(Counter, traps={"step": trap}) for trap in (gate, hang)], num_workers=1)
    give_up_on_a_step(envs, gate)
    threading.Timer(0.2, gate.open).start()
    envs.close()
    assert envs.processes[0].exitcode == 0


@pytest.mark.parametrize("closer", ["handler", "thread"])
def test_a_second_close_can_force_the_first(make, tmp_path, closer):
    gate = Gate(tmp_path)
    envs = make(counters(1, traps={"close": gate}))
    before = signal.signal(SPARE_SIGNAL, lambda *_: envs.close(terminate=True))
    force = partial(signal_self, SPARE_SIGNAL) if closer == "handler" else partial(envs.close, terminate=True)
    threading.Thread(target=lambda: (wait_until(gate.is_reached), force())).start()
    try:
        envs.close()
    finally:
        signal.signal(SPARE_SIGNAL, before)
    assert is_gone(envs.processes[0].pid)


@pytest.mark.parametrize(
    "ending",
    [
        "threading.Thread(target=envs.close, daemon=True).start(); wait_until(gate.is_reached)",
        "signal.signal(ALARM, lambda *_: sys.exit()); set_alarm(0.2); envs.close()",
    ],
    ids=["in another thread", "left by a handler"],
)
def test_an_exit_waits_for_a_close_that_is_under_way(tmp_path, ending):
    source = f"""
        from pathlib import Path
        from tests.helpers import wait_until
        gate = Gate(Path())
        gate.open()
        traps = {{"close": lambda: (gate(), save(Path("0.saved"), 1))}}
        envs = AsyncVectorEnv(counters(1, traps=traps), context=QUICK)
        {ending}
    """
    assert run_python(script(tmp_path, PRELUDE + guarded(source)), cwd=tmp_path).stderr == ""
    assert names(tmp_path) == ["0"]
