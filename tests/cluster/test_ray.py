import gc
import multiprocessing
import os
import random
from functools import partial

import numpy as np
import pytest
import ray
from gymnasium.vector import AutoresetMode
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from spacecodec import WorkerError
from spacecodec.wrappers import RecordEpisodeStatistics
from tests.aio.contract import PoolContract
from tests.cluster.conftest import STORE_BYTES
from tests.envs import WIDE, Counter, counters, hang, save, save_in_background
from tests.helpers import assert_same, is_gone, wait_until
from tests.systems import kill_self
from tests.vector.contract import WorkersContract
from tests.vector.row_kinds import check_row_kinds


def node_id():
    return ray.get_runtime_context().get_node_id()


class TestRay(WorkersContract, PoolContract):
    pass


def test_options_reach_ray_and_close_frees_the_actors_but_not_the_session(make):
    options = {"resources": {"far": 2}, "runtime_env": {"env_vars": {"COLOUR": "red"}}}
    envs = make(counters(3, width=WIDE), actor_options=options)
    assert envs.call("run", partial(os.getenv, "COLOUR")) == ("red",) * 3
    assert node_id() not in envs.call("run", node_id)
    assert envs.reset()[0][:, 0].tolist() == [0, 1, 2]
    pids = envs.call("run", os.getpid)
    envs.close()
    wait_until(lambda: all(map(is_gone, pids)) and ray.available_resources().get("far") == 4)
    assert ray.is_initialized()


def test_a_replacement_gets_the_attributes_and_a_global_stream_of_its_own(make):
    envs = make(counters(2), max_restarts=1)
    envs.reset()
    envs.set_attr("note", ["a", "b"])
    draws = envs.call("run", lambda: random.random())
    envs.call_each("arm", [("step", kill_self)], env_ids=[1])
    with pytest.warns(RuntimeWarning, match="was replaced"):
        envs.step([0, 0])
    assert envs.get_attr("note") == ("a", "b")
    assert len({*draws, *envs.call("run", lambda: random.random())}) == 4


def test_a_lack_of_room_names_the_resources(make):
    with pytest.raises(WorkerError, match=r"no room.*needs \{'GPU': 1\}.*0 of 0 GPU"):
        make(counters(2), actor_options={"num_gpus": 1}, placement_timeout=1)


def test_a_stuck_step_is_restarted(make):
    envs = make([Counter, partial(Counter, traps={"step": hang})], max_restarts=1, step_timeout=2)
    envs.reset()
    with pytest.warns(RuntimeWarning, match="step_timeout"):
        assert envs.step([0, 0])[3].tolist() == [False, True]


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_node_is_removed_in_the_middle_of_a_run(cluster, make, max_restarts):
    node = cluster.add_node(num_cpus=2, object_store_memory=STORE_BYTES)
    cluster.wait_for_nodes()
    options = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node.node_id, soft=True)}
    envs = make(counters(2), num_actors=1, actor_options=options, max_restarts=max_restarts)
    assert envs.call("run", node_id) == (node.node_id,) * 2
    envs.reset(seed=0)
    before = envs.step([1, 1])[0]
    envs.call("arm", "step", hang)
    envs.step_async([2, 2])
    cluster.remove_node(node)
    if not max_restarts:
        with pytest.raises(WorkerError, match="was lost") as caught:
            envs.step_wait()
        assert caught.value.env_ids == (0, 1)
        return
    with pytest.warns(RuntimeWarning, match="was lost"):
        observations, _, _, truncations, _ = envs.step_wait()
    assert_same((observations, truncations), (before, np.ones(2, bool)))
    assert envs.step([3, 3])[0][:, 1:3].tolist() == [[1, 0]] * 2


def test_an_object_ref_in_an_env_fn_lives_as_long_as_restarts_need_it_and_no_longer(make):
    def env_fn(ref):
        return Counter(int(ray.get(ref)[0]))

    envs = make([partial(env_fn, ray.put(np.full(100_000, 7)))], max_restarts=1)
    name = envs.env_fns.pop().args[0].hex()
    envs.reset()
    gc.collect()
    envs.call("arm", "step", kill_self)
    with pytest.warns(RuntimeWarning, match="was lost"):
        envs.step([0])
    assert envs.get_attr("label") == (7,)
    envs.close()
    wait_until(lambda: name not in ray._private.worker.global_worker.core_worker.get_all_reference_counts())


def test_ray_is_told_to_keep_the_order_of_calls(make):
    assert make(counters(1))._engine.backend._options["allow_out_of_order_execution"] is False
    with pytest.raises(ValueError, match="allow_out_of_order_execution.*in order"):
        make(counters(1), actor_options={"allow_out_of_order_execution": True})


def test_close_lets_the_others_save_and_names_a_stuck_step(make, tmp_path):
    slow = {
        "step": partial(save, tmp_path / "stepped", 0.3),
        "close": partial(save_in_background, tmp_path / "saved", 2),
    }
    envs = make([partial(Counter, traps=traps) for traps in (slow, {"step": hang})])
    envs.reset()
    envs.step_async([0, 0])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.01)
    with pytest.warns(RuntimeWarning, match=r"Environments \[1\] were stopped"):
        envs.close()
    assert (tmp_path / "saved").exists()


def test_a_caller_who_only_looks_gets_a_large_reply_from_another_node(make):
    envs = make(counters(2, width=50 * WIDE), actor_options={"resources": {"far": 1}})
    envs.send_reset()
    wait_until(lambda: len(envs.ready_ids) == 2)
    assert envs.recv(timeout=0).observations[:, 0].tolist() == [0, 1]


def test_stable_baselines3_takes_it_under_our_wrappers(make):
    from spacecodec.sb3 import as_vec_env

    envs = as_vec_env(RecordEpisodeStatistics(make(counters(2, [1, 2]), autoreset_mode="SameStep")))
    envs.reset()
    _, _, dones, infos = envs.step(np.array([4, 6]))
    assert (dones.tolist(), infos[0]["episode"]["r"], envs.get_attr("label", [1])) == ([True, False], 2, [1])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_flags_of_rows_agree_with_what_the_environments_logged(make, mode):
    check_row_kinds(partial(make, autoreset_mode=mode, max_restarts=99), examples=3, steps=8)
