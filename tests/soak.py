"""Ten million steps, each checked, with more workers than cores and random pauses on both sides.

python -m tests.soak [STEPS]
"""

import random
import sys
import time
from functools import partial

import numpy as np
import psutil

from spacecodec._os.cores import usable_cores
from spacecodec.vector import AsyncVectorEnv
from tests.envs import Counter

LENGTH = 997
LOST_WAKE_UP = 0.4
"""A worker whose wake-up was lost sleeps for half a second."""


def pause(chance):
    """Sometimes waits for about as long as the other side spins before it sleeps."""
    if chance.random() < 0.002:
        time.sleep(chance.uniform(0, 0.004))


class Fitful(Counter):
    def __init__(self, label, width):
        super().__init__(label, LENGTH, width)
        self.chance = random.Random(label)

    def step(self, action):
        pause(self.chance)
        return super().step(action)


def soak(total, width, first_ready, **options):
    workers = 2 * usable_cores() + 1
    n, chance, actions = 3 * workers, random.Random(0), np.random.default_rng(0)
    with AsyncVectorEnv([partial(Fitful, i, width) for i in range(n)], num_workers=workers, **options) as envs:
        processes = [psutil.Process(), *(psutil.Process(process.pid) for process in envs.processes)]
        envs.reset()
        counts, sent, ids, done, slowest, warm = np.zeros(n, int), np.zeros(n, int), np.arange(n), 0, 0.0, None
        while done < total:
            pause(chance)
            sent[ids] = actions.integers(100, size=len(ids))
            started = time.monotonic()
            if first_ready:
                envs.send(sent[ids], ids)
                observations, rewards, *_, ids = envs.recv(chance.randint(1, n), timeout=10)
            else:
                envs.step_async(sent)
                observations, rewards, *_ = envs.step_wait(timeout=10)
            slowest = max(slowest, time.monotonic() - started)
            counts[ids] += 1
            episodes, steps = divmod(counts[ids], LENGTH + 1)
            expected = np.stack([ids, episodes + 1, steps, sent[ids] * (steps > 0)], axis=1)
            assert (observations[:, :4] == expected).all(), "a stale or misplaced row"
            assert (observations[:, -1] == steps).all(), "a half-written row"
            assert (2 * rewards == expected[:, 3]).all(), "a stale reward"
            done += len(ids)
            if warm is None and done > total / 5:
                warm = sum(process.memory_info().rss for process in processes)
        growth = sum(process.memory_info().rss for process in processes) - warm
        envs.recv()
    print(f"{done:>9,} steps, {width=}, {first_ready=}, {options}: slowest {slowest:.3f} s, memory {growth:+,} bytes")
    assert slowest < LOST_WAKE_UP, "a lost wake-up"
    assert growth < 4 << 20, "memory grew"


if __name__ == "__main__":
    total = int(sys.argv[1]) if sys.argv[1:] else 10_000_000
    soak(0.5 * total, 5, False)
    soak(0.3 * total, 5, True)
    soak(0.1 * total, 4000, False)
    soak(0.05 * total, 4000, True)
    soak(0.05 * total, 5, True, shared_memory=False)
