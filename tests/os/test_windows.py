"""What only Windows has. It is not collected elsewhere."""

import _winapi
import ctypes
import multiprocessing
import os
import signal
import venv
from functools import partial

import psutil
import pytest

from spacecodec import WorkerError
from spacecodec._os import win32
from tests.envs import Counter, counters, hang, save
from tests.helpers import is_gone, wait_until
from tests.systems import press_ctrl_c


def exists(name):
    kernel = ctypes.windll.kernel32
    handle = kernel.OpenFileMappingW(4, False, name) or kernel.OpenEventW(0x100000, False, name)
    return bool(handle and kernel.CloseHandle(handle))


def test_no_named_object_outlives_a_parent_that_is_terminated(start):
    program, pids = start(
        """
        from spacecodec._os import win32
        names, make_name = [], win32._name
        win32._name = lambda *ending: names.append(make_name(*ending)) or names[-1]
        if __name__ == "__main__":
            envs = AsyncVectorEnv(counters(2))
            print(*[process.pid for process in envs.processes], flush=True)
            print(*names, flush=True)
            input()
        """,
    )
    names = program.stdout.readline().split()
    assert [exists(name) for name in names] == [True] * 4  # three bells and the memory
    program.kill()
    wait_until(lambda: all(map(is_gone, pids)) and not any(map(exists, names)))
    program.communicate()


def press_ctrl_break(pid):
    """Wine's console passes on no other event than Ctrl-C, so this starts the threads that a console would."""
    for process in [*psutil.Process(pid).children(), psutil.Process(pid)]:
        handle = _winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, process.pid)
        routine, event = ctypes.windll.kernelbase.CtrlRoutine, ctypes.c_void_p(signal.CTRL_BREAK_EVENT)
        assert ctypes.windll.kernel32.CreateRemoteThread(ctypes.c_void_p(handle), None, None, routine, event, 0, None)


@pytest.mark.parametrize(("press", "name"), [(press_ctrl_c, "SIGINT"), (press_ctrl_break, "SIGBREAK")])
def test_a_trainer_that_handles_a_consoles_event_keeps_its_workers(start, press, name):
    program, _ = start(
        f"""
        if __name__ == "__main__":
            seen = []
            signal.signal(signal.{name}, lambda *_: seen.append(1))
            with AsyncVectorEnv(counters(2)) as envs:
                envs.reset()
                print(os.getpid(), flush=True)
                while not seen:
                    envs.step([0, 0])
                time.sleep(0.5)
                print(envs.get_attr("label"))
        """,
    )
    press(program.pid)
    assert program.communicate(timeout=60) == ("(0, 1)\n", "")


def test_a_status_is_reported_in_hexadecimal_with_its_name(make):
    with pytest.raises(WorkerError, match=r"exited with code 0xC00000FD \(stack overflow\)") as caught:
        make(counters(1)).call("run", partial(os._exit, 0xC00000FD - (1 << 32)))
    assert caught.value.exitcode == 0xC00000FD


@pytest.mark.parametrize(
    ("code", "text"), [(3, "exited with code 3"), (0xE06D7363, "exited with code 0xE06D7363"), (-15, "was terminated")]
)
def test_other_exit_codes(code, text):
    assert win32.describe_exit(code) == text


def test_a_stuck_worker_is_cut_short_behind_more_than_its_socket_holds(make, tmp_path):
    envs = make([Counter, partial(Counter, traps={"close": partial(save, tmp_path / "saved")})], num_workers=1)
    envs.reset()
    envs.call_each("arm", [("step", hang)], env_ids=[0])
    envs.send([0], [0])
    envs.send_reset([1], options={"scene": bytes(64 << 20)})
    with pytest.raises(multiprocessing.TimeoutError, match="timed out"):
        envs.recv(timeout=1)
    with pytest.warns(RuntimeWarning, match=r"Environments \[0\] were stopped by force"):
        envs.close()
    assert (tmp_path / "saved").exists()


def test_workers_may_be_started_by_a_launcher(start, tmp_path):
    venv.create(tmp_path / "venv", system_site_packages=True)
    program, (launcher, worker) = start(
        f"""
        if __name__ == "__main__":
            multiprocessing.set_executable({str(tmp_path / "venv/Scripts/python.exe")!r})
            envs = AsyncVectorEnv(counters(2), num_workers=1)
            print(envs.processes[0].pid, envs.call("run", os.getpid)[0], flush=True)
            envs.call_async("run", hang)
            try:
                envs.call_wait(0.5)
            except multiprocessing.TimeoutError:
                envs.close()
        """,
    )
    assert launcher != worker
    assert "Environments [0] were stopped by force" in program.communicate(timeout=60)[1]
    assert is_gone(worker)
