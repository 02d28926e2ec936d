"""Fails if a case has slowed between two pytest-benchmark runs: python -m benchmarks.compare SAVED LATEST

A case is judged by its speed-up over its baseline within each run, which a slow or busy machine changes little.
"""

import json
import sys
from pathlib import Path

TOLERANCE = 1.5


def speedups(path):
    cases = json.loads(Path(path).read_text())["benchmarks"]
    return {case["group"]: case["extra_info"]["speedup"] for case in cases if "speedup" in case["extra_info"]}


def main(saved_path, latest_path):
    saved, latest = speedups(saved_path), speedups(latest_path)
    slowed = [case for case in saved if saved[case] > TOLERANCE * latest.get(case, 0)]
    for case in saved:
        print(f"{case:<28}{saved[case]:>8.1f}x ->{latest.get(case, 0):>8.1f}x{'  SLOWER' * (case in slowed)}")
    print(f"{len(slowed)} of {len(saved)} cases are missing or more than {TOLERANCE} times slower.")
    return 1 if slowed or not saved else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
