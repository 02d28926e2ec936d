"""Programs with a Ray session of their own, or none."""

import pytest

from spacecodec.ray import RayVectorEnv
from tests.envs import Counter
from tests.helpers import ROOT, run_python, script
from tests.manual import doc_programs, undocumented


def test_without_a_session_it_says_to_start_one():
    with pytest.raises(RuntimeError, match=r"ray\.init"):
        RayVectorEnv([Counter])


@pytest.mark.parametrize("source", doc_programs("ray"))
def test_a_code_block_of_the_manual_runs(source, tmp_path):
    assert "Traceback" not in run_python(script(tmp_path, source)).stderr


def test_every_public_name_is_documented():
    assert undocumented("spacecodec.ray") == []


def test_the_benchmark_runs():
    assert "by hand" in run_python("-m", "benchmarks.cluster", "--once", cwd=ROOT).stdout


def test_leaving_the_script_closes_the_environments_before_ray_shuts_down(tmp_path):
    source = f"""
        import multiprocessing.util, pathlib, ray
        from spacecodec.ray import RayVectorEnv
        from tests.envs import *
        ray.init(num_cpus=1, include_dashboard=False)
        envs = RayVectorEnv(counters(1, traps={{"close": partial(save, pathlib.Path({str(tmp_path)!r}, "saved"), 2)}}))
    """
    run_python(script(tmp_path, source))
    assert (tmp_path / "saved").exists()
