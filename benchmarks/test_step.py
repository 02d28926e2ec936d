"""A step, against Gymnasium's class, and the part of it that the caller's process does."""

import os
import time
from contextlib import closing
from functools import partial

import gymnasium
import pytest

from benchmarks.timing import stepping
from benchmarks.workloads import WORKLOADS, Playback
from spacecodec.vector import AsyncVectorEnv
from tests.helpers import assert_same

CASES = {
    "cartpole": WORKLOADS["cartpole-8"],
    "nested": WORKLOADS["nested-64"][:16],
    "cameras": WORKLOADS["cameras-16"][:8],
    "infos": [partial(Playback, with_infos=True)] * 8,
}
OPTIONS = {"default": {}, "auto": {"num_workers": "auto"}, "pipes": {"shared_memory": False}}


def assert_same_steps(ours, env_fns):
    """From a reset until past the end of an episode."""
    with closing(gymnasium.vector.SyncVectorEnv(env_fns)) as oracle:
        step, expected = stepping(ours), stepping(oracle)
        for _ in range(205):
            assert_same(step(), expected())


@pytest.mark.parametrize("mode", OPTIONS)
@pytest.mark.parametrize("case", CASES)
def test_step(timed, case, mode):
    env_fns = CASES[case]
    with AsyncVectorEnv(env_fns, **OPTIONS[mode]) as ours, closing(gymnasium.vector.AsyncVectorEnv(env_fns)) as theirs:
        timed(stepping(ours), stepping(theirs))
        assert_same_steps(ours, env_fns)


@pytest.mark.parametrize("case", ["nested", "cameras"])
def test_first_ready(timed, case):
    """Half of the environments at a time, twice, against one lock step."""
    env_fns, half = CASES[case], len(CASES[case]) // 2
    with AsyncVectorEnv(env_fns, num_workers="auto") as ours, AsyncVectorEnv(env_fns, num_workers="auto") as whole:
        ours.reset(seed=0)
        ours.send(actions := ours.action_space.sample())
        timed(lambda: [ours.send(actions[:half], ours.recv(half).env_ids) for _ in range(2)], stepping(whole))
        ours.recv()
        assert_same_steps(ours, env_fns)


class Stopwatch:
    """A clock that leaves out the time that is spent in `pause`."""

    paused = 0.0

    def read(self):
        return time.perf_counter() - self.paused

    def pause(self, seconds):
        start = time.perf_counter()
        while (elapsed := time.perf_counter() - start) < seconds:
            os.sched_yield()
        self.paused += elapsed


STOPWATCH = Stopwatch()


@pytest.mark.benchmark(timer=STOPWATCH.read)
@pytest.mark.parametrize("case", ["nested", "infos"])
def test_parent(timed, case):
    """The worker's time would hide a slowdown here, so the clock stands still until the worker has finished."""
    with AsyncVectorEnv(CASES[case], num_workers=1) as envs:
        envs.reset(seed=0)
        actions = envs.action_space.sample()

        def step():
            envs.step_async(actions)
            STOPWATCH.pause(100e-6)
            return envs.step_wait()

        timed(step)
        assert_same_steps(envs, CASES[case])
