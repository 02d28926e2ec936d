"""Starting, closing and exiting."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import psutil
import pytest
from gymnasium.error import ClosedEnvironmentError

from spacecodec.vector import AsyncVectorEnv
from tests.envs import WIDE, Counter, Gate, counters, fail, hang
from tests.helpers import ROUNDS, in_rounds, is_gone, run_python, script, times, wait_until
from tests.systems import QUICK, START_METHODS, WINDOWS, open_handles, press_ctrl_c, shared_mappings
from tests.vector.programs import PRELUDE, settings


def stuck_program(start, tmp_path, setting, trap):
    program, pids = start(
        f"""
        import pathlib
        def trap():
            pathlib.Path({str(tmp_path)!r}, "reached").touch()
            {trap}
        loud = {{"close": lambda: os.write(1, b"closed\\n")}}
        if __name__ == "__main__":
            env_fns = [*counters(2, traps=loud), lambda: Counter(traps={{"step": trap, **loud}})]
            envs = AsyncVectorEnv(env_fns, **{setting})
            envs.reset()
            print(*[process.pid for process in envs.processes], flush=True)
            try:
                envs.step([0, 0, 0])
            finally:
                envs.close()
        """,
    )
    wait_until((tmp_path / "reached").exists)
    return program, pids


@settings
def test_ctrl_c_gives_one_traceback_and_a_prompt_exit(start, tmp_path, setting):
    program, pids = stuck_program(start, tmp_path, setting, "hang()")
    press_ctrl_c(program.pid)
    errors = program.communicate(timeout=10)[1]
    assert (errors.count("Traceback"), errors.strip().splitlines()[-1]) == (1, "KeyboardInterrupt")
    assert all(map(is_gone, pids))


@settings
def test_workers_follow_a_killed_parent_even_while_a_step_holds_the_gil(start, tmp_path, setting):
    program, pids = stuck_program(start, tmp_path, setting, "hang_in_compiled_code()")
    program.kill()
    wait_until(lambda: all(map(is_gone, pids)), 2)
    program.communicate()


@settings
def test_the_workers_of_a_killed_parent_close_their_environments_if_they_can(start, tmp_path, setting):
    program, pids = stuck_program(start, tmp_path, setting, "hang()")
    program.kill()
    wait_until(lambda: all(map(is_gone, pids)), 2)
    assert program.communicate() == ("closed\n" * 3, "")


@settings
def test_an_environment_may_have_a_child_and_exit_needs_no_close(start, setting):
    program, pids = start(
        f"""
        class Parent(Counter):
            def __init__(self):
                super().__init__()
                self.child = multiprocessing.get_context(QUICK).Process(target=hang, daemon=True)
                self.child.start()
                self.pids = os.getpid(), self.child.pid
        if __name__ == "__main__":
            envs = AsyncVectorEnv([Parent] * 3, daemon=False, **{setting})
            envs.reset()
            print(*sum(envs.get_attr("pids"), ()), flush=True)
        """,
    )
    assert (program.communicate(timeout=20)[1], program.returncode) == ("", 0)
    assert all(map(is_gone, pids))


@settings
@pytest.mark.needs("fork")
def test_a_forked_child_leaves_its_parents_workers_alone(tmp_path, setting):
    source = f"""
        import gc, pytest, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        if __name__ == "__main__":
            envs = AsyncVectorEnv(counters(3), **{setting})
            envs.reset()
            if os.fork() == 0:
                pytest.raises(RuntimeError, envs.reset).match("fork")
                envs.close()
                del envs
                gc.collect()
                sys.exit()
            assert os.wait()[1] == 0
            print(envs.step([0, 0, 0])[0][:, 2])
    """
    result = run_python(script(tmp_path, PRELUDE + source))
    assert (result.stdout, result.stderr) == ("[1 1 1]\n", "")


@pytest.mark.parametrize("method", START_METHODS)
def test_classes_of_the_main_module_keep_their_identity(tmp_path, method):
    source = f"""
        import pytest
        class Broken(Exception):
            pass
        class Main(Counter):
            def check(self, value):
                raise Broken(isinstance(value, Broken))
        if __name__ == "__main__":
            with AsyncVectorEnv([Main], context={method!r}) as envs:
                print(pytest.raises(Broken, envs.call, "check", Broken()).value)
    """
    assert run_python(script(tmp_path, PRELUDE + source)).stdout == "True\n"


@pytest.mark.needs("resource limits")
def test_256_environments_fit_1024_descriptors_and_more_get_advice(tmp_path):
    source = """
        import pytest, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        with AsyncVectorEnv(counters(256), context="fork") as envs:
            envs.reset()
            assert envs.step([1] * 256)[0][:, 0].tolist() == list(range(256))
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        pytest.raises(OSError, AsyncVectorEnv, counters(64), context="fork").match("num_workers")
        print(multiprocessing.active_children())
    """
    assert run_python(script(tmp_path, PRELUDE + source)).stdout == "[]\n"


@pytest.mark.needs("resource limits")
def test_pipes_take_over_with_one_warning_where_shared_memory_cannot_be_had(tmp_path):
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        with AsyncVectorEnv(counters(2), context="fork") as envs:
            envs.reset()
            print(envs.shared_memory, envs.step([4, 5])[0][:, 3])
    """
    result = run_python("-B", script(tmp_path, PRELUDE + source))
    assert result.stdout == "False [4 5]\n"
    assert result.stderr.count("Warning") == 1
    assert "File too large" in result.stderr


def test_no_environment_is_built_in_the_parent(make_any, tmp_path):
    make_any([lambda: Counter(traps={"init": (tmp_path / str(os.getpid())).touch})] * 2, observation_mode="different")
    assert len({int(path.name) for path in tmp_path.iterdir()} - {os.getpid()}) == len(list(tmp_path.iterdir())) == 2


def test_workers_outlive_the_thread_that_made_them(make):
    made = []
    thread = threading.Thread(target=lambda: made.append(make(counters(2))))
    thread.start()
    thread.join()
    made[0].call("run", partial(time.sleep, 1.2))  # longer than a worker outlives its parent
    assert made[0].get_attr("label") == (0, 1)


@pytest.mark.filterwarnings("ignore:Environments")
@pytest.mark.parametrize("method", ["step", "close"])
def test_close_with_a_timeout_ends_a_worker_that_ignores_sigterm(make, tmp_path, method):
    gate = Gate(tmp_path)
    envs = make(counters(3, traps={method: gate}))
    envs.call("run", partial(signal.signal, signal.SIGTERM, signal.SIG_IGN))
    envs.reset()
    if method == "step":
        envs.step_async([0, 0, 0])
        wait_until(gate.is_reached)
    started = time.monotonic()
    with pytest.warns(UserWarning, match="pending") if method == "step" else contextlib.nullcontext():
        envs.close(timeout=0.3)
    assert time.monotonic() - started < 1.3
    assert {process.exitcode for process in envs.processes} - {0} == {-15 if WINDOWS else -9}  # 0 if not yet begun


def test_close_does_not_wait_for_a_step_that_was_given_up(make):
    envs = make(counters(2, traps={"step": hang}))
    envs.reset()
    envs.step_async([0, 0])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.01)
    with pytest.warns(RuntimeWarning, match="by force"):
        envs.close()
    assert not any(process.is_alive() for process in envs.processes)


def test_an_environment_that_fails_to_close_does_not_stop_its_neighbour(tmp_path):
    traps = [fail, (tmp_path / "closed").touch]
    AsyncVectorEnv([partial(Counter, traps={"close": trap}) for trap in traps], num_workers=1).close()
    assert (tmp_path / "closed").exists()


@pytest.mark.filterwarnings("ignore:Calling `close`")
def test_close_from_another_thread_ends_a_wait(make, tmp_path):
    gate = Gate(tmp_path)
    envs = make(counters(2, traps={"reset": gate}))
    closer = threading.Thread(target=lambda: (wait_until(gate.is_reached), envs.close(terminate=True)))
    closer.start()
    with pytest.raises(ClosedEnvironmentError):
        envs.reset()
    closer.join()


def test_collecting_the_object_closes_it(tmp_path):
    envs = AsyncVectorEnv(counters(1, traps={"close": (tmp_path / "closed").touch}))
    (process,) = envs.processes
    del envs
    assert process.exitcode == 0
    assert (tmp_path / "closed").exists()


@in_rounds
def test_two_hundred_lives_leave_nothing_behind(turn):
    me, closed = psutil.Process(), []

    def live(number):
        with AsyncVectorEnv(counters(2, width=WIDE), shared_memory=number % 2, context=QUICK) as envs:
            envs.reset()
            envs.step([0, 0])
        closed.append(envs)  # closing, and not collection, must let go

    def holdings():
        gc.collect()
        return open_handles(), shared_mappings(), len(me.children()), threading.active_count()

    live(1)
    before = holdings()
    for number in range(times(200) // ROUNDS):
        live(number)
    assert holdings() == before


def test_idle_workers_sleep(make):
    envs = make(counters(2))
    envs.reset()

    def cpu_seconds():
        return max(envs.call("run", time.process_time))

    before = cpu_seconds()
    time.sleep(1)
    assert cpu_seconds() - before < (0.02 if WINDOWS else 0.01)  # Windows counts in ticks of 16 ms


def test_several_at_once_are_independent(make):
    first, second = make(counters(2)), make(counters(3))
    first.reset()
    second.reset()
    first.step_async([1, 2])
    assert second.step([3, 4, 5])[0][:, 3].tolist() == [3, 4, 5]
    assert first.step_wait()[0][:, 3].tolist() == [1, 2]
    first.close()
    assert second.get_attr("steps") == (1, 1, 1)


def test_an_owner_whose_methods_make_the_environments_is_collected():
    class Trainer:
        def __init__(self):
            self.envs = AsyncVectorEnv([self.make], context=QUICK)

        def make(self):
            return Counter()

    (process,) = Trainer().envs.processes
    gc.collect()
    assert process.exitcode == 0


def test_a_missing_main_guard_is_an_error_however_large_the_closure(tmp_path):
    source = """
        blob = bytes(5 << 20)
        AsyncVectorEnv([lambda: Counter(blob)], context="spawn")
    """
    result = subprocess.run([sys.executable, script(tmp_path, PRELUDE + source)], capture_output=True, text=True)
    assert "WorkerError: The worker of environments [0] exited with code 1 as it started" in result.stderr
    assert "__main__" in result.stderr.splitlines()[-1]


@pytest.mark.filterwarnings("ignore:Calling `close`")
@pytest.mark.parametrize("history", ["a poll", "a timeout, and then a wait that finished", "a reset"])
def test_close_waits_for_a_step_unless_the_latest_wait_was_given_up(make, tmp_path, history):
    gate = Gate(tmp_path)
    envs = make([Counter, partial(Counter, traps={"step": gate, "close": (tmp_path / "closed").touch})])
    envs.reset()
    envs.send([0], [1])
    wait_until(gate.is_reached)
    if history == "a reset":
        envs.reset_async()
    else:
        with pytest.raises(multiprocessing.TimeoutError):
            envs.recv(1, timeout=0 if history == "a poll" else 0.01)
    if "finished" in history:
        envs.get_attr("label", env_ids=[0])
    threading.Timer(1.3, gate.open).start()  # after the grace for a step that was given up
    envs.close()
    assert (tmp_path / "closed").exists()


@pytest.mark.parametrize("ending", ["envs.close()", ""])
def test_one_that_a_module_still_holds_at_exit_prints_nothing(ending):
    source = f"""
import gymnasium
from spacecodec.vector import make_vec
gymnasium.kept = envs = make_vec("CartPole-v1", 2, vector_kwargs={{"context": {QUICK!r}}})
{ending}
"""
    assert run_python("-c", source).stderr == ""
