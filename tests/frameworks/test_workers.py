"""torch in a worker: its generator, and its thread pool."""

import pytest

from tests.helpers import run_python, script
from tests.systems import START_METHODS
from tests.vector.programs import PRELUDE, guarded

start_methods = pytest.mark.parametrize("setting", START_METHODS)
TORCH = """
        import torch
        def work(env=None):
            return (torch.ones(1 << 22) + 1).sum().item() / (1 << 22), torch.get_num_threads()
"""


@start_methods
def test_each_worker_draws_its_own_numbers_and_the_same_on_every_run(tmp_path, setting):
    source = f"""
        torch.manual_seed(0)
        with AsyncVectorEnv(counters(2), context="{setting}") as envs:
            print(*envs.apply(lambda env: torch.rand(()).item()), torch.rand(()).item())
        torch.manual_seed(0)
        print(torch.rand(()).item())
    """
    first, again = (run_python(script(tmp_path, PRELUDE + TORCH + guarded(source))).stdout.split() for _ in range(2))
    assert first == again
    assert (len(set(first)), first[2]) == (3, first[3])


@pytest.mark.needs("fork")
@pytest.mark.parametrize("variable", ["", "2"])
@pytest.mark.parametrize("setting", ["fork", "forkserver"])
def test_a_parallel_operation_before_the_fork_does_not_hang_the_workers(tmp_path, monkeypatch, setting, variable):
    monkeypatch.setenv("OMP_NUM_THREADS", variable) if variable else monkeypatch.delenv("OMP_NUM_THREADS", False)
    (tmp_path / "busy.py").write_text("import torch\ntorch.set_num_threads(2)\ntorch.ones(1 << 22) + 1")
    monkeypatch.chdir(tmp_path)
    source = f"""
        import busy
        multiprocessing.set_forkserver_preload(["busy"])
        with AsyncVectorEnv(counters(1), context="{setting}") as envs:
            envs.call_async("run", work)
            print(*envs.call_wait(30)[0], torch.get_num_threads())
    """
    assert run_python(script(tmp_path, PRELUDE + TORCH + guarded(source))).stdout == "2.0 1 2\n"


@start_methods
def test_torch_gets_a_workers_share_of_the_cores(tmp_path, monkeypatch, setting):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    source = f"""
        with AsyncVectorEnv(counters(2), context="{setting}") as envs:
            assert max(threads for _, threads in envs.apply(work)) <= max(os.cpu_count() // 2, 1)
    """
    run_python(script(tmp_path, PRELUDE + TORCH + guarded(source)))
