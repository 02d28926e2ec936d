"""Under a scheduler, MPI, a parameter sweep or a limit."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.envs import counters
from tests.helpers import SANITIZED, is_gone, run_python, script, wait_until
from tests.systems import SPARE_SIGNAL, START_METHODS
from tests.vector.programs import PRELUDE, guarded, settings


@settings
@pytest.mark.needs("signals between processes")
def test_a_trainer_that_handles_a_signal_to_the_job_keeps_its_workers(start, setting):
    program, _ = start(
        f"""
        import select
        def save(number, _):
            if __name__ == "__main__" or multiprocessing.parent_process():  # a fork server may import this too
                os.write(1, f"{{os.getpid()}}\\n".encode())
        signal.signal(signal.SIGTERM, save)
        signal.signal(signal.SIGHUP, save)
        if __name__ == "__main__":
            with AsyncVectorEnv(counters(3), **{setting}) as envs:
                signal.signal(signal.SIGUSR1, save)
                envs.reset()
                print(os.getpid(), flush=True)
                while not select.select([sys.stdin], [], [], 0)[0]:
                    envs.step([0, 0, 0])
                os.killpg(0, signal.SIGTERM)
                envs.reset()
                print(envs.step([0, 0, 0])[0][:, 2])
            print([process.is_alive() for process in envs.processes].count(True))
        """,
    )
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        os.killpg(program.pid, number)
        assert program.stdout.readline() == f"{program.pid}\n"
    assert program.communicate("\n", timeout=60) == (f"{program.pid}\n[1 1 1]\n0\n", "")


@settings
@pytest.mark.parametrize("number", [signal.SIGTERM, SPARE_SIGNAL])
@pytest.mark.needs("signals between processes")
def test_a_trainer_with_no_handler_takes_its_workers_with_it(start, setting, number):
    program, pids = start(
        f"""
        if __name__ == "__main__":
            envs = AsyncVectorEnv(counters(3), **{setting})
            print(*[process.pid for process in envs.processes], flush=True)
            input()
        """,
    )
    os.killpg(program.pid, number)
    assert program.wait(20) == -number
    wait_until(lambda: all(map(is_gone, pids)))
    program.communicate()


@pytest.mark.needs("signals between processes")
def test_a_workers_own_children_still_die_of_sigterm(make):
    def terminate_a_child():
        if (child := os.fork()) == 0:
            signal.pause()
        os.kill(child, signal.SIGTERM)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert make(counters(1)).call("run", terminate_a_child) == (-signal.SIGTERM,)


@pytest.mark.needs("a fork server")
def test_workers_outlive_the_fork_server_and_their_deaths_are_still_seen(tmp_path):
    source = """
        import psutil, pytest
        from spacecodec import WorkerError
        from tests.helpers import is_gone, wait_until
        if __name__ == "__main__":
            with AsyncVectorEnv(counters(2), context="forkserver", max_restarts=1) as envs:
                envs.reset()
                for restarts in (0, 1):
                    server = psutil.Process(envs.processes[1].pid).parent()
                    server.kill()
                    wait_until(lambda: is_gone(server.pid))
                    envs.call("run", partial(time.sleep, 0.5))
                    assert len(multiprocessing.active_children()) == 2
                    print(envs.step([0, 0])[0][0, 2])
                    envs.processes[1].kill()
                    envs.processes[1].join()
                    if restarts:
                        print(pytest.raises(WorkerError, envs.step, [0, 0]).value.exitcode)
                    else:
                        pytest.warns(RuntimeWarning, envs.get_attr, "label")
            print(all(is_gone(process.pid) for process in envs.processes))
    """
    result = run_python(script(tmp_path, PRELUDE + source))
    assert (result.stdout.split(), result.stderr) == (["1", "2", "None", "True"], "")


@pytest.mark.parametrize("moment", ["in the wait", "between the halves"])
@pytest.mark.needs("signals between processes")
def test_time_for_which_the_job_was_stopped_does_not_count(start, moment):
    program, _ = start(
        f"""
        def stop_the_job():
            os.killpg(0, signal.SIGSTOP)
            time.sleep(0.3)
        with AsyncVectorEnv(counters(1, traps={{"step": stop_the_job}}), context="fork", step_timeout=1) as envs:
            envs.reset()
            print(os.getpid(), flush=True)
            envs.step_async([0])
            time.sleep({0.5 if moment == "between the halves" else 0})
            print(envs.step_wait()[0][:, 2])
        """,
    )
    wait_until(lambda: psutil.Process(program.pid).status() == psutil.STATUS_STOPPED)
    with pytest.raises(subprocess.TimeoutExpired):
        program.wait(1.5)
    os.killpg(program.pid, signal.SIGCONT)
    assert program.communicate(timeout=60) == ("[1]\n", "")


@pytest.mark.parametrize("method", START_METHODS)
@pytest.mark.needs("sched_setaffinity")
def test_workers_get_the_trainers_pinning_and_none_of_mpis_variables(tmp_path, method):
    source = f"""
        from multiprocessing import forkserver
        def look():
            return os.sched_getaffinity(0), os.getenv("OMPI_COMM_WORLD_RANK"), os.getenv("PMI_RANK")
        if __name__ == "__main__":
            os.environ.update(OMPI_COMM_WORLD_RANK="0", PMI_RANK="0")
            forkserver.ensure_running()
            pinned = {{max(os.sched_getaffinity(0))}}
            os.sched_setaffinity(0, pinned)
            with AsyncVectorEnv(counters(1), context={method!r}) as envs:
                print(envs.call("run", look) == ((pinned, None, None),), look() == (pinned, "0", "0"))
    """
    assert run_python(script(tmp_path, PRELUDE + source)).stdout == "True True\n"


def test_a_main_module_that_is_imported_again_sees_none_of_mpis_variables(tmp_path):
    source = """
        print(__name__, os.getenv("PMI_RANK"), flush=True)
        if __name__ == "__main__":
            AsyncVectorEnv(counters(1), context=UNFORKED).close()
    """
    lines = run_python(script(tmp_path, PRELUDE + source), env={**os.environ, "PMI_RANK": "3"}).stdout.splitlines()
    assert set(lines) == {"__main__ 3", "__mp_main__ None"}


@pytest.mark.needs("sched_setaffinity")
def test_a_busy_worker_keeps_the_pinning_that_it_is_given_between_steps(make):
    envs, allowed = make(counters(2 * os.cpu_count())), os.sched_getaffinity(0)
    envs.reset()
    pids, mask = [process.pid for process in envs.processes], allowed
    for turn in range(1, 4000):
        envs.step([0] * envs.num_envs)
        assert [os.sched_getaffinity(pid) for pid in pids] == [mask] * len(pids)
        if turn > 2000 and turn % 50 == 0:
            mask = {max(allowed)} if mask == allowed else allowed
            for pid in pids:
                os.sched_setaffinity(pid, mask)


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_a_sweep_under_joblib_starts_workers_by_every_method(tmp_path, backend):
    source = f"""
        import joblib
        def trial(method):
            before = multiprocessing.get_start_method(), multiprocessing.current_process().daemon
            with AsyncVectorEnv(counters(2), context=method) as envs:
                assert before == (multiprocessing.get_start_method(), multiprocessing.current_process().daemon)
                return envs.reset()[0][:, 0].tolist()
        if __name__ == "__main__":
            trial(START_METHODS[-1])
            print(joblib.Parallel(2, {backend!r})(map(joblib.delayed(trial), [None, *{START_METHODS}])))
    """
    assert run_python(script(tmp_path, PRELUDE + source)).stdout == f"{[[0, 1]] * (1 + len(START_METHODS))}\n"


@pytest.mark.parametrize(
    ("limit", "cause"),
    [
        ("resource.RLIMIT_NOFILE, (3, 3)", "Too many open files"),
        (
            "resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (20 << 20),) * 2",
            "Cannot allocate memory|MemoryError",
        ),
    ],
    ids=["descriptors", "memory"],
)
@pytest.mark.skipif(SANITIZED, reason="the sanitizer needs room of its own")
@pytest.mark.needs("resource limits")
def test_a_worker_that_runs_out_as_it_starts_says_so(tmp_path, limit, cause):
    source = f"""
        import psutil, resource
        def limit():
            resource.setrlimit({limit})
        env_fns = [*counters(98, width=WIDE), partial(Counter, width=WIDE, traps={{"init": limit}})]
        AsyncVectorEnv(env_fns, context="fork", num_workers=1).reset()
    """
    result = subprocess.run([sys.executable, script(tmp_path, PRELUDE + source)], capture_output=True, text=True)
    message = result.stderr.splitlines()[-1]
    assert re.search(rf"WorkerError.*environments \[0, 1.*({cause}).*num_workers.*ulimit", message)


@pytest.mark.needs("fork")
def test_naming_a_start_method_leaves_the_default_open(tmp_path):
    source = """
        AsyncVectorEnv(counters(1), context=QUICK).close()
        print(multiprocessing.get_start_method(allow_none=True))
    """
    assert run_python(script(tmp_path, PRELUDE + guarded(source))).stdout == "None\n"
