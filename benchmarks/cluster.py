"""RayVectorEnv beside the obvious use of actors: scripts/with-local-ray python -m benchmarks.cluster [--once]"""

import os
import statistics
import sys
import time
from functools import partial

import numpy as np
import ray
from gymnasium.vector import utils

from benchmarks.timing import rate, ratio, stepping
from benchmarks.workloads import SPACES, WORKLOADS, Playback
from spacecodec.ray import RayVectorEnv


class Share:
    def __init__(self, env_fns):
        self.envs = [env_fn() for env_fn in env_fns]

    def step(self, actions):
        results = [env.step(action) for env, action in zip(self.envs, actions, strict=True)]
        return [(env.reset()[0], *r[1:]) if r[2] or r[3] else r for env, r in zip(self.envs, results, strict=True)]


def by_hand(env_fns, count):
    size, space = len(env_fns) // count, SPACES["nested"]()
    actors = [ray.remote(Share).remote(env_fns[i * size : (i + 1) * size]) for i in range(count)]
    out = utils.create_empty_array(space, len(env_fns))

    def step():
        shares = ray.get([actor.step.remote(np.zeros(size, int)) for actor in actors])
        observations, *rest, infos = zip(*[result for share in shares for result in share], strict=True)
        return utils.concatenate(space, observations, out), *map(np.array, rest), infos

    step()
    return step


def driver_seconds(step, seconds):
    """The CPU time that a step takes in this process, Ray's threads included."""
    cpu, wall = time.process_time(), time.perf_counter()
    steps_per_second = rate(step, seconds)
    return (time.process_time() - cpu) / (time.perf_counter() - wall) / steps_per_second


def main(rounds, seconds):
    env_fns = WORKLOADS["nested-64"]
    for count in (2, 8):
        with RayVectorEnv(env_fns, num_actors=count) as envs:
            step = stepping(envs)
            speedup = ratio(step, by_hand(env_fns, count), rounds, seconds)
            wall = statistics.median(1 / rate(step, seconds) for _ in range(rounds))
            cpu = statistics.median(driver_seconds(step, seconds) for _ in range(rounds))
        print(
            f"nested-64 on {count} actors: {speedup:.1f}x the version by hand (goal 2); a step takes "
            f"{wall * 1e6:,.0f} us, and {cpu / count * 1e6:,.0f} us of the driver's CPU for each actor"
        )
    with RayVectorEnv([partial(Playback, "cameras")] * 16, num_actors=2) as envs:
        cpu = statistics.median(driver_seconds(stepping(envs), seconds) for _ in range(rounds))
    print(f"cameras-16 on 2 actors: the driver takes in {16 * 2 * 224 * 224 * 3 / cpu / 1e9:.1f} GB a CPU second")


if __name__ == "__main__":
    if "SPACECODEC_LOCAL_RAY" not in os.environ:
        sys.exit(__doc__)
    ray.init(num_cpus=8, include_dashboard=False, object_store_memory=200 << 20)
    main(*((1, 0) if "--once" in sys.argv else (9, 0.4)))
