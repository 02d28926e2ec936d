"""How a case is timed: in short rounds, between which its baseline or another build takes a turn."""

import itertools
import os
import socket
import statistics
from contextlib import contextmanager

import pytest

import spacecodec
from benchmarks.timing import pass_turn, rate

ROUNDS, ROUND_SECONDS, WARM_UP_SECONDS = 40, 0.008, 0.003
SPEEDUPS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--partner", type=int, help="the socket on which benchmarks.compare has two runs take turns")


@pytest.fixture(scope="session")
def partner(pytestconfig):
    """The other run of a comparison, or None."""
    if (descriptor := pytestconfig.getoption("partner")) is None:
        yield None
        return
    with socket.socket(fileno=descriptor) as other:
        other.recv(1)
        yield other


@pytest.fixture
def timed(benchmark, partner, request):
    """`timed(ours, baseline)` times a function, and returns its last result."""

    def timed(ours, baseline=None):
        if benchmark.disabled:
            return benchmark(ours)
        benchmark.group, benchmark.extra_info["package"] = request.node.originalname, spacecodec.__path__[0]
        baseline_rates = []

        def between_rounds():
            if partner:
                pass_turn(partner)
            elif baseline:
                rate(baseline, WARM_UP_SECONDS)
                baseline_rates.append(rate(baseline, ROUND_SECONDS))
            move_on()
            rate(ours, WARM_UP_SECONDS)

        with touring_the_cores() as move_on:
            # With a single call in each round, `pedantic` would take one turn fewer than the partner.
            calls = max(2, round(ROUND_SECONDS * max(rate(ours, ROUND_SECONDS) for _ in range(3))))
            result = benchmark.pedantic(ours, teardown=between_rounds, rounds=ROUNDS, iterations=calls, warmup_rounds=1)

        if baseline_rates:
            rounds = zip(benchmark.stats.stats.data, baseline_rates, strict=False)
            speedup = statistics.median(1 / (seconds * baseline_rate) for seconds, baseline_rate in rounds)
            benchmark.extra_info["speedup"] = request.config.stash.setdefault(SPEEDUPS, {})[benchmark.name] = speedup
        return result

    return timed


@contextmanager
def touring_the_cores():
    """Yields a function that pins this process to the next core. Workers that have started keep them all.

    Cores drift apart in speed, so those who take turns must use the same one. If that never changed, neither would
    the workers' places round it, and lucky ones would last for the whole case.
    """
    if not hasattr(os, "sched_setaffinity"):
        yield lambda: None
        return
    cores = os.sched_getaffinity(0)
    tour = itertools.cycle(sorted(cores))
    try:
        yield lambda: os.sched_setaffinity(0, {next(tour)})
    finally:
        os.sched_setaffinity(0, cores)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    for case, speedup in config.stash.get(SPEEDUPS, {}).items():
        terminalreporter.line(f"{case:<36}{speedup:>8.1f} times as fast as its baseline")
