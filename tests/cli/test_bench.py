import json
import math
import subprocess
import sys
from functools import partial

import pytest

from spacecodec._cli import bench
from spacecodec._cli.main import main
from spacecodec._cli.subject import Subject
from tests.envs import Counter, fail
from tests.helpers import run_python, script


def test_bench_ends_with_a_table_and_a_line_that_works(tmp_path):
    result = run_python("-m", "spacecodec", "bench", "CartPole-v1", "--num-envs", "2")
    assert "timing" in result.stderr
    assert all(text in result.stdout for text in ("SyncVectorEnv", "num_workers=None", "the same trajectory"))
    assert "num_workers=0" in result.stdout
    assert "threads=True" in result.stdout
    line = result.stdout.splitlines()[-1].strip()
    assert run_python("-c", f"{line}; print(envs.num_envs)").stdout == "2\n"


def test_bench_says_when_packing_changes_the_trajectory(tmp_path):
    source = """
        import gymnasium, itertools
        from tests.envs import Scripted
        shared = itertools.count()
        def make():
            print("noise")
            return Scripted(gymnasium.spaces.Discrete(1), reward=lambda: next(shared), terminated=True)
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


def test_bench_gives_one_line_when_another_constructor_is_cut_short(tmp_path):
    source = """
        import os, time

        def make():
            os.mkdir("only-one")
            time.sleep(200)
    """
    script(tmp_path, source)
    command = [sys.executable, "-m", "spacecodec", "bench", "--factory", "program:make", "--num-envs", "2"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert "FileExistsError" in result.stderr


def test_bench_times_a_factory_and_goes_on_where_it_needs_a_process_of_its_own(tmp_path):
    source = """
        import multiprocessing
        from tests.envs import Counter
        def make(label):
            assert multiprocessing.parent_process(), "one simulator to a process"
            return Counter(label, length=3)
    """
    script(tmp_path, source)
    arguments = "--factory", "program:make", "--kwargs", '{"label": 7}', "--num-envs", "2", "--json"
    result = run_python("-m", "spacecodec", "bench", *arguments, cwd=tmp_path)
    report = json.loads(result.stdout)
    assert "num_workers=0 cannot run" in result.stderr
    assert (report["env_id"], report["factory"], report["packing_matches"]) == (None, "program:make", True)
    assert run_python("-c", f"{report['code']}; print(*envs.get_attr('label'))", cwd=tmp_path).stdout == "7 7\n"


class Keeps(Counter):
    def __init__(self, **keywords):
        super().__init__()
        self.note = keywords


@pytest.mark.parametrize("options", [*[{"num_workers": each} for each in (None, 0, "auto")], {"threads": True}])
@pytest.mark.parametrize(
    ("subject", "name"),
    [
        (Subject(None, f"{__name__}:Keeps", {}), "note"),
        (Subject(None, f"{__name__}:Keeps", {"text": 'it\'s "é"\n', "a-b": [None], "lambda": -math.inf}), "note"),
        (Subject("Pendulum-v1", None, {"g": 1.6}), "g"),
        (Subject("gymnasium.envs:Pendulum-v1", None, {}), "g"),
    ],
)
def test_the_line_to_paste_makes_what_was_timed(subject, name, options):
    exec(subject.code(1, options), namespace := {})
    with namespace["envs"] as envs:
        assert envs.get_attr(name) == (subject.env_fn()().get_wrapper_attr(name),)
        assert len(envs.processes) == (options.get("num_workers", 0) != 0)
    assert subject.env_fn()().get_wrapper_attr(name) in (subject.kwargs, subject.kwargs.get("g", 10))


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        ("nowhere:make", "No module named 'nowhere'"),
        ("tests.envs:missing", "no attribute 'missing'"),
        ("tests.envs:WIDE", "not a function or a class"),
        ("tests/envs.py:Counter", "a module and a name"),
        ("tests.envs", "a module and a name"),
        ("tests.envs:Counter", "unexpected keyword argument 'size'"),
        ("builtins:dict", "not an environment"),
    ],
)
def test_bench_gives_one_line_for_a_bad_factory(factory, reason, capsys):
    assert main(["bench", "--factory", factory, "--kwargs", '{"size": 1}', "--num-envs", "1"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"error: cannot run {factory}: ")
    assert reason in line.removeprefix(f"error: cannot run {factory}: ")


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ([], "one of the arguments ENV_ID --factory is required"),
        (["CartPole-v1", "--factory", "a:b"], "not allowed with"),
        (["--factory", "a:b", "--kwargs", "{size: 1}"], "expected a JSON object"),
        (["--factory", "a:b", "--kwargs", "[1]"], "expected a JSON object"),
    ],
)
def test_bench_refuses_arguments_that_make_no_sense(arguments, reason, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert reason in capsys.readouterr().err


def test_bench_points_to_factory_when_a_callable_is_given_as_an_id(capsys):
    assert main(["bench", "tests.envs:Counter"]) == 1
    assert "--factory tests.envs:Counter" in capsys.readouterr().err


def test_each_environment_gets_keywords_of_its_own():
    make = Subject(None, f"{__name__}:Keeps", {"tasks": [1]}).env_fn()
    assert [make().note["tasks"].pop() for _ in range(2)] == [1, 1]


class Solitary(Counter):
    is_taken = False

    def __init__(self):
        super().__init__(length=3, traps={"init": fail} if Solitary.is_taken else None)
        Solitary.is_taken = True


def test_the_check_of_packing_says_when_an_environment_needs_a_process_to_itself():
    matches, verdict = bench._check_packing([Solitary] * 2, print)
    assert matches is False
    assert "FAILS with KeyError('the simulator broke')" in verdict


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
