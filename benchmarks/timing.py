"""Timing on a noisy machine: contenders take short turns, and only figures from one round are compared."""

import itertools
import statistics
import time


def stepping(envs):
    """A function that steps a Gymnasium vector environment."""
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = itertools.cycle([envs.action_space.sample() for _ in range(61)])
    return lambda: envs.step(next(actions))


def rate(function, seconds):
    """Calls a second. The clock is read between ever longer runs, so that it adds nothing to a short call."""
    calls, run, start = 0, 1, time.perf_counter()
    while True:
        for _ in range(run):
            function()
        calls += run
        elapsed = time.perf_counter() - start
        if elapsed >= seconds:
            return calls / elapsed
        run = calls // 8 + 1


def ratio(function, baseline, rounds, seconds):
    """How many times as fast `function` is: the median of the rounds."""
    return statistics.median(rate(function, seconds) / rate(baseline, seconds) for _ in range(rounds))
