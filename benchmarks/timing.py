"""Timing on a noisy machine: contenders take short turns, and only figures from one round are compared."""

import itertools
import statistics
import time
from contextlib import suppress

import numpy as np


def settle_allocator():
    """Until a process has freed a large array, glibc gives each large batch back to the kernel, at a fault a page."""
    np.empty(30 << 20, np.uint8)  # it learns from sizes up to 32 MiB


def stepping(envs):
    """A function that steps a Gymnasium vector environment."""
    envs.reset(seed=0)
    envs.action_space.seed(0)
    actions = itertools.cycle([envs.action_space.sample() for _ in range(61)])
    return lambda: envs.step(next(actions))


def step_tianshou(envs, actions):
    """Tianshou's vector environments leave it to the caller to reset those that have ended."""
    _, _, terminations, truncations, _ = result = envs.step(actions)
    if len(ended := np.flatnonzero(terminations | truncations)):
        envs.reset(ended)
    return result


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


def pass_turn(partner):
    """Let the process at the other end of a socket run, until it passes the turn back or ends."""
    with suppress(ConnectionError):
        partner.send(b".")
        partner.recv(1)
