import asyncio
import sys
import threading
import time
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError

from spacecodec import WorkerError, wrappers
from spacecodec.aio import AwaitableEnvs
from spacecodec.pettingzoo import AgentsAsEnvs, ParallelVectorEnv
from spacecodec.replay import RecordTransitions, ReplayBuffer
from spacecodec.vector import AsyncVectorEnv, make_vec
from tests.agents.envs import Staggered
from tests.aio.contract import PoolContract, in_a_loop, pool_of, until
from tests.envs import Counter, Gate, Sampler, Scripted, counters, hang
from tests.helpers import assert_same
from tests.systems import QUICK, kill_self
from tests.vector.conftest import factory

KINDS = {
    "threads": {"threads": True},
    "shared": {"context": QUICK},
    "pipes": {"context": QUICK, "shared_memory": False},
}
in_threads = partial(AsyncVectorEnv, threads=True)


@pytest.fixture(params=KINDS, name="make")
def making(request):
    with factory(AsyncVectorEnv, **KINDS[request.param]) as make:
        yield make


class TestEveryKind(PoolContract):
    pass


@pytest.mark.parametrize("kind", KINDS)
@in_a_loop
async def test_a_request_wakes_the_wait_for_another(kind, tmp_path):
    """Without its alarm, each of these steps would wait for the next look for dead workers."""
    gate = Gate(tmp_path)
    async with pool_of(AsyncVectorEnv, [partial(Counter, traps={"reset": gate}), Counter], **KINDS[kind]) as pool:
        slow = asyncio.create_task(pool[0].reset())
        await pool[1].reset()
        waits = []
        for _ in range(30):
            await asyncio.sleep(0.002)
            start = time.perf_counter()
            await pool[1].step(0)
            waits.append(time.perf_counter() - start)
        gate.open()
        await slow
    assert min(waits) < 0.02


class Spy(wrappers.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.batches = []

    def actions(self, actions):
        self.batches.append((self.env_ids.tolist(), actions))
        return actions


@in_a_loop
async def test_the_requests_of_one_turn_go_out_as_one_batch():
    envs = Spy(in_threads(counters(4), autoreset_mode="Disabled"))
    async with AwaitableEnvs(envs) as pool:
        await asyncio.gather(*(env.reset() for env in pool))
        await asyncio.gather(*(pool[i].step(10 * i) for i in (3, 0, 2)))
    assert_same(envs.batches, [([3, 0, 2], np.array([30, 0, 20]))])
    assert envs.closed


@in_a_loop
async def test_an_environment_gets_its_action_as_it_was_when_it_was_given():
    space = spaces.Box(-9, 9, (2,))
    async with pool_of(in_threads, [partial(Sampler, space, space)] * 3) as pool:
        await asyncio.gather(*(env.reset() for env in pool))
        shared = np.zeros(2)

        async def step(env, value):
            shared[:] = value
            await env.step(shared)

        await asyncio.gather(step(pool[0], 1), step(pool[1], 2), pool[2].step([3, 4]))
        kept = [await env.apply(getattr, "actions") for env in pool]
    assert_same(kept, [[np.full(2, 1.0)], [np.full(2, 2.0)], [[3, 4]]])


@in_a_loop
async def test_a_refused_action_fails_only_its_own_step():
    space = spaces.Dict(move=spaces.Discrete(2))
    async with pool_of(in_threads, [partial(Sampler, space, space)] * 2) as pool:
        await asyncio.gather(*(env.reset() for env in pool))
        bad, good = await asyncio.gather(pool[0].step({}), pool[1].step({"move": 1}), return_exceptions=True)
    assert "move" in str(bad)
    assert good[1] == 1


@in_a_loop
async def test_wrappers_and_replay_see_every_episode():
    async def play(env):
        for _ in range(2):
            await env.reset()
            while not any((result := await env.step(2))[2:4]):
                assert "episode" not in result[4]
        return result[4]["episode"]["l"], result[0].shape

    envs = in_threads(counters(3, [2, 3, 5]), autoreset_mode="Disabled")
    replay = ReplayBuffer(envs.single_observation_space, envs.single_action_space, 99, 3)
    envs = wrappers.FrameStackObservation(wrappers.RecordEpisodeStatistics(RecordTransitions(envs, replay)), 2)
    async with AwaitableEnvs(envs) as pool:
        assert await asyncio.gather(*map(play, pool)) == [(length, (2, 5)) for length in (2, 3, 5)]
    assert len(replay) == 20


@in_a_loop
async def test_a_wrappers_own_apply_is_not_gone_round():
    class Doubled(wrappers.Wrapper):
        def apply(self, *args, **kwargs):
            return tuple(2 * each for each in super().apply(*args, **kwargs))

    async with AwaitableEnvs(Doubled(in_threads(counters(3), autoreset_mode="Disabled"))) as pool:
        with pytest.raises(TypeError, match="Doubled has an `apply` of its own"):
            await pool[2].apply(getattr, "label")


@in_a_loop
async def test_requests_of_many_turns_all_begin_while_none_ends():
    """Each would otherwise wait for a look for dead workers, and all together for longer than the barrier does."""
    barrier, steps = threading.Barrier(200, timeout=8), []
    async with pool_of(in_threads, [partial(Counter, traps={"reset": barrier.wait})] * 200) as pool:
        for env in pool:
            steps.append(asyncio.create_task(env.reset()))
            await asyncio.sleep(0)
        assert len(await asyncio.gather(*steps)) == 200


@in_a_loop
async def test_neither_an_info_nor_a_wrappers_error_depends_on_the_others():
    def check(observations):
        assert (observations < 9).all(), "too large"
        return observations

    results = [{"info": {"x": 1}}, {"info": {"x": 0.5}}, {"obs": np.full(2, 9)}]
    envs = AsyncVectorEnv([partial(Scripted, **own) for own in results], num_workers=0, autoreset_mode="Disabled")
    async with AwaitableEnvs(wrappers.TransformObservation(envs, check)) as pool:
        await asyncio.gather(*(env.reset() for env in pool))
        *good, bad = await asyncio.gather(*(env.step(0) for env in pool), return_exceptions=True)
    assert_same([step[4] for step in good], [{"x": 1}, {"x": 0.5}])
    assert "too large" in str(bad)


@in_a_loop
async def test_without_workers_an_exit_in_a_step_leaves_the_pool_usable():
    async with pool_of(AsyncVectorEnv, [partial(Counter, traps={"step": sys.exit})], num_workers=0) as (env,):
        await env.reset()
        with pytest.raises(WorkerError, match="were interrupted"):
            await env.step(0)
        assert (await env.reset())[1] == {"episode_number": 2}


@in_a_loop
async def test_results_may_be_by_agent():
    with ParallelVectorEnv([Staggered] * 2, num_workers=0, autoreset_mode="Disabled") as oracle:
        oracle.reset(seed=0)
        actions = oracle.action_space.sample()
        expected = oracle.step(actions)
    async with pool_of(ParallelVectorEnv, [Staggered] * 2, threads=True) as pool:
        await pool[1].reset(seed=1)
        result = await pool[1].step({agent: batch[1] for agent, batch in actions.items()})
    assert result[1:4] == tuple({agent: batch[1] for agent, batch in part.items()} for part in expected[1:4])
    assert result[4]["done"] is False


@pytest.mark.parametrize("shared_memory", [True, False])
@in_a_loop
async def test_a_dead_worker_fails_its_own_requests_and_no_others(shared_memory, tmp_path):
    gate, options = Gate(tmp_path), {"context": QUICK, "num_workers": 2, "shared_memory": shared_memory}
    env_fns = [partial(Counter, traps={"step": trap}) for trap in (kill_self, hang, hang, gate, int)]
    async with pool_of(AsyncVectorEnv, env_fns, **options) as pool:
        await asyncio.gather(*(env.reset() for env in pool))
        other = asyncio.create_task(pool[3].step(0))
        lost = await asyncio.gather(pool[0].step(0), pool[1].step(0), return_exceptions=True)
        assert [(type(error), error.env_ids) for error in lost] == [(WorkerError, (0, 1, 2))] * 2
        with pytest.raises(WorkerError, match=r"environments \[0, 1, 2\]"):
            await pool[2].apply(id)
        gate.open()
        assert (await other)[4] == {"steps": 1}


@pytest.mark.filterwarnings("ignore:The worker of")
@in_a_loop
async def test_a_restart_is_a_truncation_and_a_call_is_repeated(tmp_path):
    def die_once(env):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            kill_self()
        return env.label

    async with pool_of(AsyncVectorEnv, counters(2), context=QUICK, max_restarts=1) as pool:
        await pool[1].reset()
        assert await pool[1].apply(die_once) == 1
        assert (await pool[1].step(0))[1:] == (0.0, False, True, {"restarted": True})


@in_a_loop
async def test_an_idle_pool_uses_no_processor(make):
    async with pool_of(make, counters(2)) as pool:
        await pool[0].reset()
        before = time.process_time()
        await asyncio.sleep(0.3)
        assert time.process_time() - before < 0.1


@in_a_loop
async def test_the_loop_runs_on_while_the_environments_close(make, tmp_path):
    gate = Gate(tmp_path)

    async def open_the_gate():
        await until(gate.is_reached)
        gate.open()

    envs = make([partial(Counter, traps={"close": gate})], autoreset_mode="Disabled")
    async with AwaitableEnvs(envs) as pool:
        opener = asyncio.create_task(open_the_gate())
    assert opener.done()
    assert envs.closed
    with pytest.raises(ClosedEnvironmentError, match="outside of `async with"):
        await pool[0].reset()


@in_a_loop
async def test_leaving_fails_a_request_that_is_stuck(make, tmp_path):
    gate = Gate(tmp_path)
    with pytest.warns(RuntimeWarning, match=r"Environments \[0\] were"):  # noqa: PT031
        async with pool_of(make, [partial(Counter, traps={"reset": gate})]) as pool:
            stuck = asyncio.create_task(pool[0].reset())
            await until(gate.is_reached)
    gate.open()
    with pytest.raises(ClosedEnvironmentError, match="closed during a request"):
        await stuck


@pytest.mark.filterwarnings("ignore:Calling `close` while waiting")
@in_a_loop
async def test_closing_the_vector_environment_fails_what_is_awaited(tmp_path):
    gate = Gate(tmp_path)
    envs = in_threads([partial(Counter, traps={"reset": gate})], autoreset_mode="Disabled")
    async with AwaitableEnvs(envs) as pool:
        stuck = asyncio.create_task(pool[0].reset())
        await until(gate.is_reached)
        closing = asyncio.create_task(asyncio.to_thread(envs.close, 60))
        with pytest.raises(ClosedEnvironmentError):
            await stuck
        gate.open()
        await closing


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(in_threads, counters(1)), 'pass autoreset_mode="Disabled"'),
        (partial(gymnasium.vector.SyncVectorEnv, counters(1)), "needs one of ours"),
        (partial(make_vec, "CartPole-v1", 4, "vector_entry_point", {"num_workers": 0}), "can each step alone"),
        (lambda: AgentsAsEnvs(ParallelVectorEnv([Staggered], num_workers=0)), "can each step alone"),
        (lambda: gymnasium.vector.VectorWrapper(in_threads(counters(1))), "does not pass on `send`"),
    ],
)
def test_what_cannot_be_a_pool_is_refused(build, message):
    envs = build()
    with pytest.raises((TypeError, ValueError), match=message):
        AwaitableEnvs(envs)
    envs.close()


@in_a_loop
async def test_steps_that_were_sent_before_must_be_received_first():
    with in_threads(counters(1), autoreset_mode="Disabled") as envs:
        envs.send_reset()
        with pytest.raises(AlreadyPendingCallError, match="in use"):
            await AwaitableEnvs(envs).__aenter__()
        envs.recv()
        async with AwaitableEnvs(envs):
            with pytest.raises(AlreadyPendingCallError, match="in use"):
                await AwaitableEnvs(envs).__aenter__()
