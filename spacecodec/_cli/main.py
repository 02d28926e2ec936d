"""The command line: `python -m spacecodec bench`."""

from __future__ import annotations

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from spacecodec._cli.bench import Report, benchmark
from spacecodec._cli.subject import Subject


def main(argv: Sequence[str] | None = None) -> int:
    args = _parse(argv)
    subject = Subject(args.env_id, args.factory, args.kwargs)
    # A benchmark saves nothing, and this warning would stand before the error that caused it.
    warnings.filterwarnings("ignore", "Environments .* were stopped by force", RuntimeWarning)
    # Whatever an environment prints goes to stderr, so that stdout holds the report alone.
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        report = benchmark(subject, args.num_envs, lambda line: print(line, file=sys.stderr, flush=True))
    except Exception as error:
        reason = " ".join(str(error).partition("\n\n")[0].split())  # a WorkerError goes on with a traceback
        print(f"error: cannot run {subject.name}: {type(error).__name__}: {reason}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)
    print(json.dumps(report, indent=2) if args.json else _table(subject, report))
    return 0


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m spacecodec")
    bench = parser.add_subparsers(dest="command", required=True).add_parser(
        "bench", help="time an environment under Gymnasium and under spacecodec"
    )
    source = bench.add_mutually_exclusive_group(required=True)
    source.add_argument("env_id", nargs="?", metavar="ENV_ID", help="such as CartPole-v1, or ale_py:ALE/Pong-v5")
    source.add_argument("--factory", metavar="MODULE:CALLABLE", help="what makes an environment that has no id")
    bench.add_argument("--kwargs", type=_keywords, default={}, metavar="JSON", help="keywords for making it")
    bench.add_argument("--num-envs", type=int, default=8, metavar="N", help="how many environments (default: 8)")
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    args = parser.parse_args(argv)
    if args.num_envs < 1:
        parser.error("--num-envs must be at least 1")
    return args


def _keywords(text: str) -> dict[str, Any]:
    expected = """expected a JSON object, such as '{"size": 8, "walls": true}'"""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{expected}, got {text} ({error})") from error
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"{expected}, got {text}")
    return value


def _table(subject: Subject, report: Report) -> str:
    lines = [f"{subject.name}, {report['num_envs']} environments", "", f"{'':<42}{'steps/s':>10}{'speed-up':>10}"]
    lines += [f"{row['name']:<42}{row['steps_per_second']:>10,.0f}{row['speedup']:>9.1f}x" for row in report["results"]]
    advice = 'To use the fastest, put this under `if __name__ == "__main__":`'
    return "\n".join([*lines, "", report["packing"], "", advice, "", f"    {report['code']}"])
