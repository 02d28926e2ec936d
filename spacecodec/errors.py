"""The exceptions that spacecodec raises."""

from __future__ import annotations

from collections.abc import Iterable

__all__ = ["CapacityError", "EncodeError", "LayoutError", "WorkerError"]


class EncodeError(ValueError):
    """A value does not fit its space. The message starts with the path to the part that does not."""


class CapacityError(EncodeError):
    """A value of no fixed size is too large for its slot. The message has the `ragged_bytes` that it needs."""


class LayoutError(ValueError):
    """A space cannot be laid out, or a buffer cannot hold it: it is closed, too small, or another space's."""


class WorkerError(RuntimeError):
    """A worker was lost, or produced something that cannot leave its process.

    `env_ids` are the environments concerned. `exitcode` is the worker's, negative for a signal, or None if the
    worker lives or its exit code is unknown.
    """

    def __init__(self, message: str, env_ids: Iterable[int] = (), exitcode: int | None = None) -> None:
        super().__init__(message)
        self.env_ids = tuple(env_ids)
        self.exitcode = exitcode
