"""The command line: `python -m spacecodec bench ENV_ID`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Sequence

from spacecodec._cli.bench import Report, benchmark
from spacecodec.vector._make import env_fn, find_spec


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m spacecodec")
    bench = parser.add_subparsers(dest="command", required=True).add_parser(
        "bench", help="time an environment under Gymnasium and under spacecodec"
    )
    bench.add_argument("env_id", metavar="ENV_ID", help="such as CartPole-v1, or ale_py:ALE/Pong-v5")
    bench.add_argument("--num-envs", type=int, default=8, metavar="N", help="how many environments (default: 8)")
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    args = parser.parse_args(argv)
    if args.num_envs < 1:
        parser.error("--num-envs must be at least 1")
    # Whatever an environment prints goes to stderr, so that stdout holds the report alone.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        make = env_fn(args.env_id, find_spec(args.env_id), (), {})
        report = benchmark(args.env_id, make, args.num_envs, lambda line: print(line, file=sys.stderr, flush=True))
    except Exception as error:
        reason = " ".join(str(error).partition("\n\n")[0].split())  # a WorkerError goes on with a traceback
        print(f"error: cannot run {args.env_id}: {type(error).__name__}: {reason}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
    print(json.dumps(report, indent=2) if args.json else _table(report))
    return 0


def _table(report: Report) -> str:
    lines = [f"{report['env_id']}, {report['num_envs']} environments", "", f"{'':<42}{'steps/s':>10}{'speed-up':>10}"]
    lines += [f"{row['name']:<42}{row['steps_per_second']:>10,.0f}{row['speedup']:>9.1f}x" for row in report["results"]]
    return "\n".join([*lines, "", report["packing"], "", "To use the fastest:", "", f"    {report['code']}"])
