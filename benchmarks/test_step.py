from contextlib import closing
from functools import partial

import gymnasium
import pytest

from benchmarks.timing import stepping
from benchmarks.workloads import WORKLOADS, Playback
from spacecodec.vector import AsyncVectorEnv

CASES = {
    "cartpole": WORKLOADS["cartpole-8"],
    "nested": WORKLOADS["nested-64"][:16],
    "cameras": WORKLOADS["cameras-16"][:8],
    "infos": [partial(Playback, with_infos=True)] * 8,
}
OPTIONS = {"default": {}, "auto": {"num_workers": "auto"}, "pipes": {"shared_memory": False}}


@pytest.mark.benchmark(max_time=0.3)
@pytest.mark.parametrize("mode", OPTIONS)
@pytest.mark.parametrize("case", CASES)
def test_step(versus, case, mode):
    env_fns = CASES[case]
    with AsyncVectorEnv(env_fns, **OPTIONS[mode]) as ours, closing(gymnasium.vector.AsyncVectorEnv(env_fns)) as theirs:
        assert versus(stepping(ours), stepping(theirs))[1].shape == (len(env_fns),)
