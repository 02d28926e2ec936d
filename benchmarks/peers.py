"""The same workloads on every peer: python -m benchmarks.peers [--once] [--save] [WORKLOAD ...]

A peer is taken from .venv-NAME if that exists (`make peers` makes them), or else from this Python, or is skipped.
`--save` writes these rows of benchmarks/results.json, which the chart and the manual's table are made from.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contenders import ENVPOOL_TASKS
from benchmarks.workloads import BATCHED, WORKLOADS
from spacecodec._os.cores import usable_cores

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results.json"
CORES = usable_cores()
PYTHON_PEERS = ["Gymnasium async", "Stable-Baselines3", "Tianshou subproc", "Tianshou shmem", "TorchRL", "PufferLib"]
ROWS = [*WORKLOADS, "ppo-cheetah-16", *BATCHED]


def contenders(workload):
    """For each, its library and the settings to try. The fastest setting counts."""
    stepped = workload.removeprefix("ppo-")
    count = BATCHED.get(workload) or len(WORKLOADS[stepped])
    # PufferLib's are its workers and the groups that they are split into; with two, it does not step in lock step.
    workers = [each for each in {CORES // 2, CORES, 2 * CORES} if each and count % each == 0]
    groups = (1, 2) if stepped == workload else (1,)
    table = {
        "Gymnasium async": ("gymnasium", ["async"]),
        "Gymnasium sync": ("gymnasium", ["sync"]),
        "Stable-Baselines3": ("stable_baselines3", [None]),
        "Tianshou subproc": ("tianshou", ["SubprocVectorEnv"]),
        "Tianshou shmem": ("tianshou", ["ShmemVectorEnv"]),
        "TorchRL": ("torchrl", [each for each in {count, CORES} if count % each == 0]),
        "PufferLib": ("pufferlib", [(each, split) for each in workers for split in groups if each % split == 0]),
        "EnvPool": ("envpool", [None] if stepped.partition("-")[0] in ENVPOOL_TASKS else []),
        "spacecodec": ("spacecodec", [None]),
        "spacecodec auto": ("spacecodec", ["auto"]),
    }
    if workload in BATCHED:  # the others cannot put this simulator in a worker
        return {name: table[name] for name in ("Gymnasium sync", "PufferLib", "EnvPool", "spacecodec auto")}
    return table


def python_for(library):
    own = ROOT / f".venv-{library}" / "bin" / "python"
    python = own if own.exists() else sys.executable
    probe = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({library!r}) is None)"
    if subprocess.run([python, "-c", probe]).returncode == 0:
        return python
    print(f"Skipping {library}, which is not installed. `make peers` installs it.")
    return None


class Runner:
    """A contender's processes. They are stopped between turns, since some spin while they wait."""

    def __init__(self, stack, python, *arguments):
        command = [python, "-m", "benchmarks.contenders", *arguments]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.process = stack.enter_context(subprocess.Popen(command, cwd=ROOT, start_new_session=True, **pipes))
        stack.callback(os.killpg, self.process.pid, signal.SIGKILL)
        measure([self], 0)


def measure(runners, seconds):
    """The sum of the rates of runners that run at once."""
    for runner in runners:
        os.killpg(runner.process.pid, signal.SIGCONT)
        os.write(runner.process.stdin.fileno(), f"{seconds}\n".encode())
    answers = [runner.process.stdout.readline() for runner in runners]
    for runner, answer in zip(runners, answers, strict=True):
        if not answer:
            raise SystemExit(f"This failed; run it to see why: {runner.process.args}")
        os.killpg(runner.process.pid, signal.SIGSTOP)
    return sum(map(float, answers))


def run(workload, pythons, rounds, seconds):
    """For each contender, its rate in each round."""
    with ExitStack() as stack:
        teams = {}
        for name, (library, settings) in contenders(workload).items():
            if pythons[library] and settings:
                tried = [[Runner(stack, pythons[library], library, repr(each), workload)] for each in settings]
                teams[name] = max(tried, key=lambda team: max(measure(team, seconds) for _ in range(3)))
        if not workload.startswith("ppo-"):
            teams["limit"] = [Runner(stack, sys.executable, "limit", str(CORES), workload) for _ in range(CORES)]
        return [{name: measure(team, seconds) for name, team in teams.items()} for _ in range(rounds)]


def summarize(workload, table):
    rates = {name: round(statistics.median(row[name] for row in table)) for name in table[0]}
    print(workload, *(f"{name} {rate:,}" for name, rate in rates.items()), sep=" | ")

    def versus(baseline):
        return statistics.median(max(row.get("spacecodec", 0), row["spacecodec auto"]) / baseline(row) for row in table)

    def best_peer(row):
        return max((row[name] for name in PYTHON_PEERS if name in row), default=row["Gymnasium sync"])

    print(f"    against the best Python peer {versus(best_peer):.2f}", end="")
    if "limit" in rates:
        print(f" (goal 1.5), or the limit {versus(lambda row: row['limit']):.2f} (goal 0.85)", end="")
    print(f"; against EnvPool {versus(lambda row: row['EnvPool']):.2f}" if "EnvPool" in rates else "", flush=True)
    return rates


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(ROWS))
    parser.add_argument("--once", action="store_true", help="only check that it runs")
    parser.add_argument("--save", action="store_true")
    args = parser.parse_args()
    pythons = {library: python_for(library) for library, _ in contenders("cartpole-8").values()}
    rounds, seconds = (1, 0) if args.once else (11, 0.3)
    results = {name: summarize(name, run(name, pythons, rounds, seconds)) for name in args.workloads or ROWS}
    if args.save:
        results = json.loads(RESULTS.read_text())["steps_per_second"] | results
        RESULTS.write_text(json.dumps({"cores": CORES, "steps_per_second": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
