"""What macOS does differently, imitated."""

import os
import subprocess
from pathlib import Path

import pytest

from tests.helpers import run_python, script
from tests.vector.programs import PRELUDE, guarded


@pytest.fixture(scope="module")
def like_macos(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "like_macos.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("like_macos.c"), "-o", library], check=True)
    return {**os.environ, "LD_PRELOAD": str(library)}


@pytest.mark.needs("LD_PRELOAD")
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_full_socket_blocks_neither_a_timeout_nor_close(tmp_path, like_macos, shared_memory):
    source = f"""
        import pytest
        envs = AsyncVectorEnv(counters(2, width=WIDE), {shared_memory}, context=QUICK, num_workers=1)
        envs.reset()
        assert envs.call("echo", bytes(1 << 20))[1] == (1, (bytes(1 << 20),), {{}})
        envs.call_each("arm", [("step", hang)], env_ids=[0])
        envs.send([0], [0])
        envs.send_reset([1], options={{"large": bytes(20 << 20)}})
        pytest.raises(multiprocessing.TimeoutError, envs.recv, timeout=0.2)
        with pytest.warns(RuntimeWarning, match=r"Environments .0. were"):
            envs.close()
    """
    result = run_python("-W", "ignore::UserWarning", script(tmp_path, PRELUDE + guarded(source)), env=like_macos)
    assert result.stderr == ""


@pytest.mark.needs("LD_PRELOAD")
@pytest.mark.parametrize("width", [5, 100_000])
def test_close_stops_a_worker_that_is_sending_results_which_nobody_reads(tmp_path, like_macos, width):
    source = f"""
        traps = [{{"step": partial(time.sleep, 0.3)}}, {{"step": hang}}]
        env_fns = [partial(Counter, width={width}, traps=each) for each in traps]
        with AsyncVectorEnv(env_fns, shared_memory=False, context=QUICK, num_workers=1) as envs:
            envs.reset()
            envs.send([0, 0])
            time.sleep(0.1)
        print(envs.processes[0].exitcode)
    """
    assert run_python(script(tmp_path, PRELUDE + guarded(source)), env=like_macos).stdout == "0\n"


@pytest.mark.parametrize("shift", [-1e5, 1e5])
def test_timeouts_hold_where_pythons_clock_is_not_that_of_c(tmp_path, shift):
    prelude = f"""
        import time
        time.monotonic = lambda real=time.monotonic: real() + {shift}
    """
    source = """
        import pytest
        from spacecodec import WorkerError
        traps = {"step": partial(time.sleep, 0.3)}
        with AsyncVectorEnv(counters(1, traps=traps), context=QUICK, step_timeout=2) as envs:
            envs.reset()
            envs.step_async([0])
            pytest.raises(multiprocessing.TimeoutError, envs.step_wait, 0.05)
            envs.step_wait(20)
            envs.call("arm", "step", hang)
            pytest.raises(WorkerError, envs.step, [0]).match("step_timeout")
    """
    assert run_python(script(tmp_path, prelude + PRELUDE + guarded(source))).stderr == ""
