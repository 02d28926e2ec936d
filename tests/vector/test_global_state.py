"""What a worker would otherwise inherit from its parent: random generators and thread pools."""

import random

import numpy as np
import pytest
import threadpoolctl

from spacecodec._os.cores import usable_cores
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Counter, counters
from tests.helpers import run_python, script
from tests.systems import START_METHODS, kill_self
from tests.vector.programs import PRELUDE, guarded

pytestmark = pytest.mark.filterwarnings("ignore:The worker of:RuntimeWarning")
start_methods = pytest.mark.parametrize("setting", START_METHODS)


def draw(env=None):
    return np.random.rand(), random.random()  # noqa: NPY002


def test_every_worker_has_streams_of_its_own(make_any):
    first, second = (make_any(counters(2), max_restarts=1) for _ in range(2))
    draws = [*first.apply(draw), *second.apply(draw)]
    first.reset()
    first.call_each("arm", [("step", kill_self)], env_ids=[0])
    first.step([0, 0])
    draws += first.apply(draw, env_ids=[0])
    assert len(set(np.ravel(draws))) == 10


@start_methods
def test_a_seeded_script_gets_the_same_numbers_and_keeps_its_own(tmp_path, setting):
    source = f"""
        import random, numpy as np
        np.random.seed(int(sys.argv[1])), random.seed(int(sys.argv[1]))
        with AsyncVectorEnv(counters(2), context="{setting}") as envs:
            print(*np.ravel(envs.apply(lambda env: (np.random.rand(), random.random()))))
        print(np.random.rand(), random.random())
    """
    path = script(tmp_path, PRELUDE + guarded(source))
    first, again, other = (run_python(path, seed).stdout.split() for seed in "001")
    assert first == again
    assert len({*first, *other}) == 12
    assert list(map(float, first[4:])) == [np.random.RandomState(0).rand(), random.Random(0).random()]


def seeding_env():
    np.random.seed(5), random.seed(5)  # noqa: NPY002
    return Counter()


def test_an_env_fn_that_seeds_for_itself_wins(make_any):
    expected = np.random.RandomState(5).rand(), random.Random(5).random()
    assert make_any([seeding_env] * 2).apply(draw) == (expected, expected)


POOLS = """
        import numpy, threadpoolctl
        def sizes(env=None):
            assert (numpy.ones((500, 500)) @ numpy.ones((500, 500)) == 500).all()
            import scipy.linalg  # which brings a BLAS that the parent has not loaded
            return sorted({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
"""


def pool_sizes(tmp_path, monkeypatch, setting, workers, **variables):
    """Those of all workers. The parent's pools and variables must be as they were."""
    for name in ("OMP", "OPENBLAS", "MKL"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    source = f"""
        before = dict(os.environ), threadpoolctl.threadpool_info()
        with AsyncVectorEnv(counters({workers}), context="{setting}") as envs:
            print(*sum(envs.apply(sizes), []))
        assert before == (dict(os.environ), threadpoolctl.threadpool_info())
        assert (numpy.ones((500, 500)) @ numpy.ones((500, 500)) == 500).all()
    """
    return set(map(int, run_python(script(tmp_path, PRELUDE + POOLS + guarded(source))).stdout.split()))


several_cores = pytest.mark.skipif(
    usable_cores() < 2 or not threadpoolctl.threadpool_info(), reason="no pool would have a second thread"
)


@start_methods
@several_cores
def test_a_workers_thread_pools_have_its_share_of_the_cores(tmp_path, monkeypatch, setting):
    assert max(pool_sizes(tmp_path, monkeypatch, setting, 2)) <= usable_cores() // 2
    assert min(pool_sizes(tmp_path, monkeypatch, setting, 1)) > 1


@start_methods
@several_cores
@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
def test_the_users_number_of_threads_is_kept(tmp_path, monkeypatch, setting, name):
    assert pool_sizes(tmp_path, monkeypatch, setting, 2, **{name: "2"}) == {2}


def test_environments_in_the_callers_process_leave_its_state_alone():
    before = np.random.get_state()[1].tolist(), random.getstate(), threadpoolctl.threadpool_info()  # noqa: NPY002
    AsyncVectorEnv(counters(2), num_workers=0).close()
    assert before == (np.random.get_state()[1].tolist(), random.getstate(), threadpoolctl.threadpool_info())  # noqa: NPY002
