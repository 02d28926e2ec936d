"""How Python objects cross: the arguments of resets, calls and their results, descriptions and exceptions."""

from __future__ import annotations

import bdb
import contextlib
import pickle
import sys
import traceback
from collections.abc import Callable
from typing import Any

from spacecodec._engine.protocol.names import Names
from spacecodec._wire.copies import copy_all, copy_data
from spacecodec._wire.pickling import UnportableError, dumps, loads, snapshot


class RemoteTraceback(Exception):
    """The cause of an environment's exception: where in the worker it was raised."""


class Serializer:
    """Pickles. `is_local` says that both sides are on one machine, so that a value may hold handles."""

    in_one_process = False
    packs_all_descriptions = True

    def __init__(self, is_local: bool = True) -> None:
        self._is_local = is_local

    def pack(self, value: object, for_call: bool = False) -> Any:
        """The payload for some data, or `for_call` for a function with its arguments or for its result."""
        return dumps(value, self._is_local)

    def unpack(self, payload: Any) -> Any:
        return loads(payload)

    def snapshot(self, value: object) -> Callable[[], Any]:
        """A function that gives `value` as it is now, and can be packed any number of times."""
        return snapshot(value, self._is_local)

    def pack_error(self, error: BaseException) -> Any:
        pickled = None
        if not isinstance(error, UnportableError) and not isinstance(error.__cause__, UnportableError):
            with contextlib.suppress(UnportableError):
                pickled = dumps(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return pickle.dumps((pickled, summary, "".join(traceback.format_exception(error)).rstrip()))

    def unpack_error(self, failures: dict[int, Any], names: Names) -> BaseException:
        """The exception to raise for the packed errors of some environments: that of the first."""
        env_id, error = next(iter(failures)), None
        pickled, summary, frames = pickle.loads(failures[env_id])
        with contextlib.suppress(UnportableError):
            error = pickled and loads(pickled)
        if not isinstance(error, BaseException):
            return names.error(f"{names.noun} {env_id} failed with {summary}\n\n{frames}", failures)
        # This goes round the class's own __setattr__, which a frozen dataclass makes raise.
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"{names.origin(failures)}\n\n{frames}"))
        return _with_note(error, names.origin(failures)) if sys.version_info >= (3, 11) else error


class Copier(Serializer):
    """Within one process, where a payload is a copy of the value, and a request that was cut short has none."""

    in_one_process = True

    def pack(self, value: object, for_call: bool = False) -> Any:
        """A call passes objects as themselves, since reaching them is what it is for."""
        return copy_data(value) if for_call else copy_all(value)

    def unpack(self, payload: Any) -> Any:
        return payload

    def pack_error(self, error: BaseException) -> Any:
        """Ctrl-C, an exit and the quitting of a debugger are meant for the caller, and do not wait for the others."""
        if isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit):
            return error
        try:
            raise error
        finally:
            del error  # or its traceback would hold it, and with it the caller's frames, in a cycle

    def unpack_error(self, failures: dict[int, Any], names: Names) -> BaseException:
        if (error := next(iter(failures.values()))) is not None:
            return _with_note(error, names.origin(failures))
        lost = [env_id for env_id in failures if failures[env_id] is None]
        return names.error(
            f"{names.some(lost).capitalize()} were interrupted, and have no result. Call `reset()`.", lost
        )


class ThreadCopier(Copier):
    """An environment in a thread goes on while the caller looks at what it gave, so a call copies objects too."""

    packs_all_descriptions = False  # the front end keeps only the first, and compares the others with it

    def pack(self, value: object, for_call: bool = False) -> Any:
        return copy_all(value)

    def pack_error(self, error: BaseException) -> Any:
        return error


def _with_note(error: BaseException, note: str) -> BaseException:
    notes = getattr(error, "__notes__", ())
    if note not in notes:  # an environment may raise one object again and again
        BaseException.__setattr__(error, "__notes__", [*notes, note])
    return error
