"""The time and memory of spacecodec.replay: beside the peers that are installed, and as a buffer grows."""

import argparse
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import psutil

from benchmarks import replays
from benchmarks.replays import SPACES
from benchmarks.timing import rate, settle_allocator
from benchmarks.workloads import sensors

PEERS = {
    "spacecodec": ("spacecodec", replays.Ours),
    "spacecodec.sb3": ("stable_baselines3", replays.OursForStableBaselines3),
    "Stable-Baselines3": ("stable_baselines3", replays.StableBaselines3),
    "cpprb": ("cpprb", replays.Cpprb),
    "cpprb, sharing": ("cpprb", replays.CpprbSharing),
    "TorchRL": ("torchrl", replays.TorchRL),
}
RANKED = (replays.Ours, replays.Cpprb, replays.TorchRL)
CASES = {"box": (320_000, None), "nested": (320_000, None), "wide": (32_000, None), "atari": (16_000, 4)}
GROWTH = {
    "usual": (sensors(10), 100_000, 16),
    "10x capacity": (sensors(10), 1_000_000, 16),
    "10x leaves": (sensors(100), 100_000, 16),
    "10x environments": (sensors(10), 100_000, 160),
    "a tenth of Atari": (SPACES["atari"](), 100_000, 16, 4),
}


def first_filling(cls, *arguments):
    """The seconds and the bytes for each transition. A small one goes first, to import what the class needs."""
    cls(arguments[0], 2 * arguments[2], *arguments[2:]).build().fill()
    contender, before = cls(*arguments), psutil.Process().memory_info().rss
    contender.build()
    start = time.perf_counter()
    contender.fill()
    seconds, size = time.perf_counter() - start, psutil.Process().memory_info().rss - before
    return seconds / contender.capacity, size / contender.capacity


def apart(*arguments):
    """In a new process, whose memory nothing has used before."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(first_filling, *arguments).result()


def table(title, entries, turns):
    """`entries` has, by name, a class and its arguments. Each kind of call is timed in turns among them."""
    calls = {}
    for name, (cls, *arguments) in entries.items():
        contender = cls(*arguments).build().fill()
        calls[name] = [contender.add, contender.draw]
        if cls in RANKED:
            calls[name].append(cls(*arguments).build(ranked=True).fill().draw_by_priority)
    rounds = [
        {name: [1e6 / rate(call, 0.2 * (turns > 1)) for call in calls[name]] for name in calls} for _ in range(turns)
    ]
    print(f"{title:<20}{'bytes':>10}{'add µs':>10}{'draw µs':>10}{'priority µs':>13}")
    for name, entry in entries.items():
        medians = [statistics.median(column) for column in zip(*(each[name] for each in rounds), strict=True)]
        print(f"  {name:<18}{apart(*entry)[1]:>10,.0f}", *(f"{each:>9,.1f}" for each in medians), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {[*CASES, 'growth', 'filling']}; all by default")
    parser.add_argument("--once", action="store_true", help="only see that it runs, with small buffers")
    options = parser.parse_args()
    turns, scale = (1, 100) if options.once else (9, 1)
    settle_allocator()
    for name in options.names or [*CASES, "growth", "filling"]:
        if name == "growth":
            entries = {key: (replays.Ours, space, size // scale, *rest) for key, (space, size, *rest) in GROWTH.items()}
            table(name, entries, turns)
        elif name == "filling":
            for case, (capacity, _) in CASES.items():
                arguments = SPACES[case](), 4 * capacity // scale, 16
                # The best turn of each, since a virtual machine is several times slower at pages that it never had.
                rounds = [[apart(cls, *arguments)[0] for cls in (replays.Arrays, replays.Ours)] for _ in range(turns)]
                theirs, ours = map(min, zip(*rounds, strict=True))
                print(f"The first filling with {case} is {theirs / ours:.2f} times as fast as np.empty's")
        else:
            arguments = SPACES[name](), CASES[name][0] // scale, 16, CASES[name][1]
            table(name, {key: (cls, *arguments) for key, (module, cls) in PEERS.items() if find_spec(module)}, turns)


if __name__ == "__main__":
    main()
