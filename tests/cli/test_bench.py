import json
import subprocess
import sys
from functools import partial

import pytest

from spacecodec._cli import bench
from tests.envs import Counter
from tests.helpers import run_python, script


def test_bench_ends_with_a_table_and_a_line_that_works(tmp_path):
    result = run_python("-m", "spacecodec", "bench", "CartPole-v1", "--num-envs", "2")
    assert "timing" in result.stderr
    assert all(text in result.stdout for text in ("SyncVectorEnv", "num_workers=None", "the same trajectory"))
    line = result.stdout.splitlines()[-1].strip()
    assert run_python("-c", f"{line}; print(envs.num_envs)").stdout == "2\n"


def test_bench_says_when_packing_changes_the_trajectory(tmp_path):
    source = """
        import gymnasium, itertools
        from tests.envs import Scripted
        shared = itertools.count()
        def make():
            print("noise")
            return Scripted(gymnasium.spaces.Discrete(1), reward=lambda: next(shared))
        gymnasium.register("Leaky-v0", make, disable_env_checker=True)
    """
    script(tmp_path, source)
    result = run_python("-m", "spacecodec", "bench", "program:Leaky-v0", "--num-envs", "2", "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (report["packing_matches"], report["num_workers"]) == (False, None)
    assert all(row["steps_per_second"] > 0 for row in report["results"])


def test_bench_goes_on_where_only_gymnasium_fails(tmp_path):
    source = """
        import gymnasium, numpy, os
        from tests.envs import Scripted
        def make():
            return Scripted(gymnasium.spaces.Discrete(1), terminated=True, info={"x": numpy.ones(os.getpid())})
        gymnasium.register("Uneven-v0", make, disable_env_checker=True)
    """
    script(tmp_path, source)
    result = run_python("-m", "spacecodec", "bench", "program:Uneven-v0", "--num-envs", "2", cwd=tmp_path)
    assert "AsyncVectorEnv cannot run" in result.stderr
    assert "num_workers=None" in result.stdout


@pytest.mark.parametrize("env_id", ["Nothing-v0", "nowhere:Nothing-v0", "not an id", "a:b:c", ":CartPole-v1"])
def test_bench_gives_one_line_for_an_unknown_id(env_id):
    result = subprocess.run([sys.executable, "-m", "spacecodec", "bench", env_id], capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert env_id in result.stderr


def test_bench_gives_one_line_for_a_constructor_that_fails(tmp_path):
    script(tmp_path, "import gymnasium, tests.envs; gymnasium.register('Broken-v0', tests.envs.fail)")
    command = [sys.executable, "-m", "spacecodec", "bench", "program:Broken-v0"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "KeyError: 'the simulator broke'" in result.stderr


class SharesAtReset(Counter):
    """Its episodes are long, and from the second on it counts them together with its neighbours."""

    episodes = 0

    def reset(self, **keywords):
        SharesAtReset.episodes += self.episode > 0
        self.label = SharesAtReset.episodes
        return super().reset(**keywords)


def test_the_check_of_packing_goes_past_the_end_of_an_episode():
    assert bench._check_packing([partial(SharesAtReset, length=700)] * 2, print)[0] is False


def test_the_check_of_packing_says_when_no_episode_ended(monkeypatch):
    monkeypatch.setattr(bench, "EPISODE_SECONDS", 0.3)
    matches, verdict = bench._check_packing([Counter] * 2, print)
    assert matches is None
    assert "could not be checked" in verdict
