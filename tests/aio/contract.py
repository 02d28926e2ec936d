"""What holds for a pool over any kind of workers. `make` builds a vector environment."""

import asyncio
import functools
from copy import deepcopy
from functools import partial

import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ResetNeeded

from spacecodec.aio import AwaitableEnvs
from tests.envs import Counter, Gate, Wanderer, counters, fail, nested_space, ragged_space
from tests.helpers import assert_same


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run


def pool_of(make, env_fns, **options):
    return AwaitableEnvs(make(env_fns, autoreset_mode="Disabled", **options))


async def until(condition):
    while not condition():  # the test has a timeout
        await asyncio.sleep(0.002)


class PoolContract:
    @pytest.mark.parametrize("space", [nested_space, ragged_space])
    @in_a_loop
    async def test_each_coroutine_sees_what_a_plain_loop_does(self, make, space):
        async def play(env, seed):
            plain, actions = Wanderer(space(), space()), spaces.Dict(dict(space()))  # in a batch's order of keys
            actions.seed(seed)
            assert_same(await env.reset(seed=seed), plain.reset(seed=seed))
            for _ in range(10 + 5 * seed):
                action = actions.sample()
                observation, reward, *flags, info = plain.step(deepcopy(action))
                assert_same(await env.step(action), (observation, float(reward), *map(bool, flags), info))
                if any(flags):
                    assert_same(await env.reset(), plain.reset())

        async with pool_of(make, [partial(Wanderer, space(), space())] * 3) as pool:
            await asyncio.gather(*map(play, pool, range(3)))

    @pytest.mark.parametrize("method", ["step", "reset", "apply"])
    @in_a_loop
    async def test_a_slow_request_holds_up_no_other(self, make, tmp_path, method):
        gate = Gate(tmp_path)
        async with pool_of(make, counters(2)) as pool:
            await pool[0].reset()
            await pool[0].apply(Counter.arm, method, gate)
            attempt = {"step": partial(pool[0].step, 1), "apply": partial(pool[0].apply, Counter.run, gate)}
            slow = asyncio.create_task(attempt.get(method, pool[0].reset)())
            await until(gate.is_reached)
            with pytest.raises(AlreadyPendingCallError, match="another request to environment 0"):
                await pool[0].step(2)
            await pool[1].reset(seed=3, options={"task": 1})
            assert (await pool[1].step(4))[1:] == (2.0, False, False, {"steps": 1})
            assert await pool[1].apply(lambda env: (env.last_seed, env.last_options)) == (3, {"task": 1})
            assert not slow.done()
            gate.open()
            await slow

    @in_a_loop
    async def test_an_error_is_raised_in_its_own_coroutine_alone(self, make):
        async with pool_of(make, [partial(Counter, traps={"step": fail}), *counters(3)]) as pool:
            await asyncio.gather(*(env.reset() for env in pool))
            attempts = pool[0].step(1), pool[1].step(2), pool[2].apply(Counter.run, fail), pool[3].reset(seed="x")
            first, second, *others = await asyncio.gather(*attempts, return_exceptions=True)
            assert [type(each) for each in (first, second, others[0])] == [KeyError, tuple, KeyError]
            assert "Seed must be a python integer" in str(others[1])
            assert [each[1] for each in await asyncio.gather(*(env.step(6) for env in pool))] == [3] * 4

    @in_a_loop
    async def test_a_cancelled_step_is_awaited_and_dropped_by_the_next_reset(self, make, tmp_path):
        gate = Gate(tmp_path)
        async with pool_of(make, [partial(Counter, traps={"step": gate})]) as (env,):
            await env.reset()
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(env.step(7), 0.05)
            with pytest.raises(ResetNeeded, match="last step or reset was cancelled"):
                await env.step(8)
            with pytest.raises(asyncio.TimeoutError):
                await asyncio.wait_for(env.reset(), 0.05)
            reset = asyncio.create_task(env.reset())
            gate.open()
            assert_same((await reset)[1], {"episode_number": 2})
            assert (await env.step(9))[0][:4].tolist() == [0, 2, 1, 9]
