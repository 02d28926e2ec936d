from contextlib import closing

import gymnasium
import numpy as np
import pytest

from benchmarks import stacks
from benchmarks.timing import stepping
from benchmarks.workloads import pendulum, pong
from spacecodec.vector import AsyncVectorEnv
from spacecodec.wrappers import FrameStackObservation


def packed(env_fn, count):
    return AsyncVectorEnv([env_fn] * count, num_workers="auto")


@pytest.mark.benchmark(max_time=0.3)
def test_ppo_wrappers(versus):
    with stacks.ours(packed(pendulum, 16)) as ours, closing(stacks.gymnasiums(packed(pendulum, 16))) as theirs:
        steps = stepping(ours), stepping(theirs)
        for own, original in list(zip(*[step() for step in steps], strict=True))[:2]:
            np.testing.assert_allclose(own, original, 1e-4, 1e-4)
        assert versus(*steps)[0] in ours.observation_space


@pytest.mark.benchmark(max_time=0.3)
def test_frame_stack(versus):
    inside = packed(lambda: gymnasium.wrappers.FrameStackObservation(pong(), 4), 8)
    with inside, FrameStackObservation(packed(pong, 8), 4) as ours:
        steps = stepping(ours), stepping(inside)
        assert all(np.array_equal(*[step()[0] for step in steps]) for _ in range(6))
        assert versus(*steps)[0] in ours.observation_space
