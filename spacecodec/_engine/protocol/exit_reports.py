"""What a worker process tells its parent as it begins, and as it stops serving, before it closes its environments.

This goes round the worker's own channel, which by the end is shut, or may be in the middle of a message.
"""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterable
from typing import NamedTuple

from spacecodec._os.system import NoteEnd, note_pair, pid_in_parent, read_notes, send_note

MAX_BYTES = 2048


class ExitReport(NamedTuple):
    interrupted: int | None
    """The environment that was cut short, if one was."""
    failure: str | None
    """What went wrong outside the environments, such as a lack of descriptors or memory."""


def send_start_note(end: NoteEnd) -> None:
    """Before the first constructor. Until then a worker has nothing to lose."""
    _send(end)


def send_exit_report(end: NoteEnd, interrupted: int | None, failure: str | None) -> None:
    _send(end, interrupted, failure and failure[: MAX_BYTES // 8])


def _send(end: NoteEnd, *report: object) -> None:
    with contextlib.suppress(OSError):  # nobody is listening any more
        send_note(end, pickle.dumps((pid_in_parent(), *report)))


class ExitReports:
    """The parent's end. All workers share `theirs`."""

    def __init__(self) -> None:
        self._ours, self.theirs = note_pair()
        self._by_pid: dict[int | None, ExitReport | None] = {}

    def by_pid(self) -> dict[int | None, ExitReport | None]:
        """The workers that have begun. Those that are still serving have None."""
        for pid, *rest in map(pickle.loads, read_notes(self._ours, MAX_BYTES)):
            self._by_pid[pid] = ExitReport(*rest) if rest else None
        return self._by_pid

    def make_room_for(self, pids: Iterable[int | None]) -> None:
        """The last of very many workers would otherwise wait to say that they begin."""
        if not self._by_pid.keys() >= set(pids):
            self.by_pid()

    def close(self) -> None:
        """It lets go of the ends, which on Windows have finalizers in Python."""
        for name in ("_ours", "theirs"):
            if end := vars(self).pop(name, None):
                end.close()
