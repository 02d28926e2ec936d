"""Fails if the checkout is slower than a saved build: python -m benchmarks.compare SAVED [-k EXPRESSION]

Each build runs the benchmarks in a pytest of its own. The two take turns of some milliseconds, so whatever slows the
machine slows both. A process can also be lucky for life, in where its memory lies, so a case that looks slower is
tried again in new processes. It fails if the median of its tries is slower, and all but one of them were suspect.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent
SUSPECT, SLOWER, MOST_TRIES = 1.05, 1.1, 7


def start(build, selection, partner, report):
    """A pytest that times the package in the folder `build`, and writes pytest-benchmark's JSON to `report`."""
    options = ["-qx", "-p", "no:xdist", "-p", "no:cacheprovider", "--benchmark-only", "--benchmark-quiet"]
    paths = ["--import-mode=append", "-o", f"pythonpath='{build}' '{ROOT}'", f"--benchmark-json={report}"]
    command = [sys.executable, "-m", "pytest", *options, *paths, f"--partner={partner.fileno()}", *selection]
    with report.with_suffix(".log").open("w") as log:
        return subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, pass_fds=[partner.fileno()])


def rounds_of(build, report):
    """For each case, the seconds that a call took in each round."""
    cases = json.loads(report.read_text())["benchmarks"]
    if strays := {case["extra_info"]["package"] for case in cases} - {str(build / "spacecodec")}:
        raise SystemExit(f"{strays.pop()} was timed in place of {build}.")
    return {case["fullname"]: case["stats"]["data"] for case in cases}


def try_once(saved, selection):
    """For each case, the checkout's time as a multiple of the saved build's."""
    reports = {saved: saved / "before.json", ROOT: saved / "after.json"}
    first, second = socket.socketpair()
    with first, second:
        second.send(b".")  # the first turn
        runs = [start(saved, selection, first, reports[saved]), start(ROOT, selection, second, reports[ROOT])]
    statuses = [run.wait() for run in runs]
    for (build, report), status in zip(reports.items(), statuses, strict=True):
        if status:
            raise SystemExit(f"{report.with_suffix('.log').read_text()}\nThe benchmarks did not pass on {build}.")
    before, after = (rounds_of(build, report) for build, report in reports.items())
    return {
        case: statistics.median(new / old for new, old in zip(after[case], before[case], strict=True)) for case in after
    }


def investigate(measure, selection):
    """The tries of each case. `measure` makes one try of the cases that some arguments of pytest select."""
    tries = defaultdict(list)
    for _ in range(MOST_TRIES):
        for case, ratio in measure(selection).items():
            tries[case].append(ratio)
        if not (selection := [case for case, ratios in tries.items() if statistics.median(ratios) > SUSPECT]):
            break
    return tries


def verdict(tries):
    """Prints every case, and returns the exit status."""
    slower = 0
    for case, ratios in tries.items():
        ratio = statistics.median(ratios)
        is_slower = ratio > SLOWER and sum(each <= SUSPECT for each in ratios) <= 1
        slower += is_slower
        spread = f" ({len(ratios)} tries, {min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)
        print(f"{case.partition('::')[2]:<36}{ratio:>6.2f} times the saved time{spread}{'  SLOWER' * is_slower}")
    print(f"{slower} of {len(tries)} cases are more than {SLOWER - 1:.0%} slower.")
    return int(slower > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("saved", type=Path, help="a folder that holds a built spacecodec, and gets the reports")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="chooses cases, as in pytest")
    args = parser.parse_args()
    saved = args.saved.resolve()
    if saved == ROOT or not (saved / "spacecodec").is_dir():
        parser.error(f"there is no saved build in {args.saved}: run `make bench` first")

    def measure(selection):
        print("Timing both builds." if "-k" in selection else f"Trying {len(selection)} again.", flush=True)
        return try_once(saved, selection)

    return verdict(investigate(measure, ["benchmarks", "-k", args.k]))


if __name__ == "__main__":
    sys.exit(main())
