"""Waiting for closing worker processes to close their environments, and cutting short those that are stuck."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from multiprocessing.process import BaseProcess
from typing import cast

from spacecodec._engine.parent.backend import GRACE
from spacecodec._engine.protocol.exit_reports import ExitReport, ExitReports
from spacecodec._os.clock import now, wait_until
from spacecodec._os.processes import SIGNAL_SECONDS
from spacecodec._os.system import cut_short, has_ended

Terminate = Callable[[list[BaseProcess]], None]


def wait_for_close(
    workers: dict[int, BaseProcess],
    env_ranges: Sequence[range],
    exit_reports: ExitReports,
    stuck: set[int],
    is_overdue: Callable[[], bool],
    terminate: Terminate,
) -> set[int]:
    """Returns the environments that were cut short, or whose workers have begun and are still there when overdue."""

    def have_ended() -> bool:
        exit_reports.by_pid()  # or the last of very many workers would wait for room to say theirs
        return all(map(has_ended, workers.values()))

    forced = _cut_short([workers[worker] for worker in stuck & workers.keys()], exit_reports, is_overdue, terminate)
    wait_until(lambda: have_ended() or is_overdue())
    return {
        env_id
        for worker, process in workers.items()
        if (process in forced or not has_ended(process)) and process.pid in exit_reports.by_pid()
        for env_id in _harmed(process, env_ranges[worker], exit_reports.by_pid()[process.pid])
    }


def _cut_short(
    stuck: list[BaseProcess], exit_reports: ExitReports, is_overdue: Callable[[], bool], terminate: Terminate
) -> list[BaseProcess]:
    """Stop what these workers are still doing after the grace. Returns those that were doing something."""

    def serving() -> list[BaseProcess]:
        closing = exit_reports.by_pid()
        return [process for process in stuck if closing.get(process.pid) is None and not has_ended(process)]

    wait_until(lambda: not serving() or is_overdue(), now() + GRACE)
    late = serving()
    for process in late:
        cut_short(cast("int", process.pid))
    wait_until(lambda: not serving(), now() + SIGNAL_SECONDS)
    terminate(serving())  # in compiled code, where no handler runs
    return late


def _harmed(process: BaseProcess, env_ids: range, report: ExitReport | None) -> Iterable[int]:
    if report is None or process.exitcode != 0:
        return env_ids
    return () if report.interrupted is None else (report.interrupted,)
