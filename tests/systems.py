"""Where the tests meet a difference between systems. Workers import this, so it imports little."""

import _thread
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import sysconfig
import time

WINDOWS = sys.platform == "win32"
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

START_METHODS = multiprocessing.get_all_start_methods()
QUICK = "spawn" if WINDOWS else "fork"
"""The start method of the tests that are about something else."""
UNFORKED = "spawn" if WINDOWS else "forkserver"
"""The same, for a process that must not fork."""

SPARE_SIGNAL, ALARM = (signal.SIGBREAK, signal.SIGTERM) if WINDOWS else (signal.SIGUSR1, signal.SIGALRM)
KILLED, KILLED_CODE = ("exited with code 9", 9) if WINDOWS else ("SIGKILL", -9)
"""How the end of a process that called `kill_self` is told."""
OWN_JOB = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
"""Starts a program that `press_ctrl_c` can reach, and reach alone."""


def lack_of(need):
    """Why a test that is marked `needs(need)` cannot run here, or None."""
    from spacecodec._os.platform import SYSTEM

    if need in ("fork", "a fork server", "signals between processes", "resource limits", "overcommit"):
        return f"Windows lacks {need}" if WINDOWS else None
    if need == "changes to a mapped file":
        return "Windows cannot shorten or replace a file that is mapped" if WINDOWS else None
    if need in ("page tables", "memfd_create", "mincore", "marks in limits"):
        return None if SYSTEM == "linux" else f"only Linux's backend has {need}"
    if need in ("sched_setaffinity", "ptrace", "LD_PRELOAD", "SEEK_DATA", "counts of voluntary switches"):
        return None if sys.platform == "linux" else f"only Linux has {need}"
    assert need == "games", need
    return "ale-py, pygame and OpenCV have no wheels for free-threaded Python" if FREE_THREADED else None


def preload(*modules):
    """Into the fork server, if there is one."""
    if not WINDOWS:
        multiprocessing.set_forkserver_preload(list(modules))


def kill_self():
    os.kill(os.getpid(), 9)  # on Windows, the exit code


def signal_self(number):
    """As if from outside. Windows handles a console's signal in a thread other than the main one."""
    signal.raise_signal(number) if WINDOWS else os.kill(os.getpid(), number)


def set_alarm(seconds):
    if not WINDOWS:
        signal.setitimer(signal.ITIMER_REAL, seconds)
    elif seconds:  # `Thread.start` waits for the thread, and an alarm in that wait breaks its lock
        _thread.start_new_thread(lambda: (time.sleep(seconds), signal.raise_signal(ALARM)), ())


def press_ctrl_c(pid):
    """For a program and all that it has started."""
    if not WINDOWS:
        return os.killpg(pid, signal.SIGINT)
    source = f"""if True:
        from ctypes import windll
        kernel = windll.kernel32
        kernel.FreeConsole()
        assert kernel.AttachConsole({pid}) and kernel.SetConsoleCtrlHandler(None, True)
        assert kernel.GenerateConsoleCtrlEvent(0, 0)
    """
    subprocess.run([sys.executable, "-c", source], check=True)


def hang_in_compiled_code():
    """It holds the GIL."""
    ctypes.PyDLL("kernel32").Sleep(1_000_000) if WINDOWS else ctypes.PyDLL(None).sleep(1000)


def open_handles():
    """How many this process has."""
    if not WINDOWS:
        return len(os.listdir("/dev/fd"))
    # Wine's GetProcessHandleCount always says 0. A semaphore is one of Python's locks, which an object may keep.
    answer, handles = (ctypes.c_uint32 * 2)(), map(ctypes.c_void_p, range(4, 1 << 13, 4))
    handles = [handle for handle in handles if ctypes.windll.kernel32.GetHandleInformation(handle, answer)]
    return sum(ctypes.windll.ntdll.NtQuerySemaphore(handle, 0, answer, 8, None) != 0 for handle in handles)


def shared_mappings():
    """How many this process has."""
    if not WINDOWS:
        import psutil

        return sum("s" in part.perms or "memfd" in part.path for part in psutil.Process().memory_maps(grouped=False))
    region, address, starts = (ctypes.c_uint64 * 6)(), 0, set()  # a MEMORY_BASIC_INFORMATION
    while ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(address), region, ctypes.c_size_t(48)):
        if region[5] & 0x40000:  # MEM_MAPPED
            starts.add(region[1])
        address = region[0] + region[3]
    return len(starts)
