"""An exception on its way from an environment to the caller."""

from __future__ import annotations

import contextlib
import pickle
import sys
import traceback
from collections.abc import Iterable
from typing import NamedTuple

from spacecodec._wire.pickling import UnportableError, dumps, loads
from spacecodec.errors import WorkerError


class RemoteTraceback(Exception):
    """The cause of an environment's exception: where in the worker it was raised."""


class Failure(NamedTuple):
    exception: bytes | None
    summary: str
    traceback: str


def capture(error: BaseException) -> bytes:
    exception = None
    if not isinstance(error, UnportableError) and not isinstance(error.__cause__, UnportableError):
        with contextlib.suppress(UnportableError):
            exception = dumps(error)
    summary = "".join(traceback.format_exception_only(error)).strip()
    return pickle.dumps(Failure(exception, summary, "".join(traceback.format_exception(error)).rstrip()))


def rebuild(failures: dict[int, bytes]) -> BaseException:
    env_id, where = next(iter(failures)), origin(failures)
    failure: Failure = pickle.loads(failures[env_id])
    error = None
    if failure.exception is not None:
        with contextlib.suppress(UnportableError):
            error = loads(failure.exception)
    if not isinstance(error, BaseException):
        return WorkerError(f"environment {env_id} failed with {failure.summary}\n\n{failure.traceback}", failures)
    # This goes round the class's own __setattr__, which a frozen dataclass makes raise.
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"{where}\n\n{failure.traceback}"))
    if sys.version_info >= (3, 11):
        add_note(error, where)
    return error


def origin(env_ids: Iterable[int]) -> str:
    env_id, *others = env_ids
    return f"Raised in environment {env_id}." + (f" Environments {others} failed too." if others else "")


def add_note(error: BaseException, note: str) -> None:
    notes = getattr(error, "__notes__", ())
    if note not in notes:  # an environment may raise one object again and again
        BaseException.__setattr__(error, "__notes__", [*notes, note])


def unreadable(env_ids: list[int], error: BaseException) -> WorkerError:
    return WorkerError(f"the result of environment {env_ids[0]} cannot be rebuilt in this process: {error}", env_ids)
