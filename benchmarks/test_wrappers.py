"""Our wrappers, against Gymnasium's on the same vector environment."""

from contextlib import closing

import gymnasium
import numpy as np

from benchmarks import stacks
from benchmarks.timing import stepping
from benchmarks.workloads import pendulum, pong
from spacecodec.vector import AsyncVectorEnv
from spacecodec.wrappers import FrameStackObservation
from tests.helpers import assert_same


def packed(env_fn, count):
    return AsyncVectorEnv([env_fn] * count, num_workers="auto")


def test_ppo_wrappers(timed):
    with stacks.ours(packed(pendulum, 16)) as ours, closing(stacks.gymnasiums(packed(pendulum, 16))) as theirs:
        step, expected = stepping(ours), stepping(theirs)
        for _ in range(205):  # first, while both have the same statistics
            (*batches, infos), (*expected_batches, expected_infos) = step(), expected()
            for each in (infos, expected_infos):
                each.get("episode", {}).pop("t", None)
            for batch, expected_batch in zip(batches, expected_batches, strict=True):
                np.testing.assert_allclose(batch, expected_batch, 1e-4, 1e-4, strict=True)
            assert_same(infos, expected_infos)
        timed(step, expected)


def test_frame_stack(timed):
    inside = packed(lambda: gymnasium.wrappers.FrameStackObservation(pong(), 4), 8)
    with inside, FrameStackObservation(packed(pong, 8), 4) as ours:
        step, expected = stepping(ours), stepping(inside)
        for _ in range(30):
            assert_same(step(), expected())
        timed(step, expected)
