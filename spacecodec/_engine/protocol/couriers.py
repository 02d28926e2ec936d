"""How Python objects cross: the arguments of resets, calls and their results, descriptions and exceptions."""

from __future__ import annotations

import bdb
from abc import ABC, abstractmethod
from typing import Any

from spacecodec._engine.protocol import failure
from spacecodec._wire.parcels import Parcel, copy_all, copy_data
from spacecodec._wire.pickling import dumps, loads
from spacecodec.errors import WorkerError

INTERRUPTED = Parcel(None)
"""The failure of a request in this process that was cut short, or was still waiting for its turn then."""


class Courier(ABC):
    takes_parcels: bool
    """Whether a packed value that has no tagged form, such as an object in an info, is a parcel and not a pickle."""

    @abstractmethod
    def pack(self, value: object) -> Any:
        """The payload for some data."""

    @abstractmethod
    def pack_call(self, value: object) -> Any:
        """The payload for a function with its arguments, or for its result."""

    @abstractmethod
    def unpack(self, payload: Any) -> Any:
        """The value in either."""

    @abstractmethod
    def capture(self, error: BaseException) -> Any:
        """The payload for an environment's exception."""

    @abstractmethod
    def rebuild(self, failures: dict[int, Any]) -> BaseException:
        """The exception to raise for the captured failures of some environments: that of the first."""


class PicklingCourier(Courier):
    """`is_local` says that both sides are on one machine, so that a value may hold handles."""

    takes_parcels = False

    def __init__(self, is_local: bool) -> None:
        self._is_local = is_local

    def pack(self, value: object) -> bytes:
        return dumps(value, self._is_local)

    pack_call = pack

    def unpack(self, payload: bytes) -> Any:
        return loads(payload)

    def capture(self, error: BaseException) -> bytes:
        return failure.capture(error)

    def rebuild(self, failures: dict[int, bytes]) -> BaseException:
        return failure.rebuild(failures)


class DirectCourier(Courier):
    """Within one process. Calls pass objects as themselves, since reaching them is what a call is for."""

    takes_parcels = True

    def pack(self, value: object) -> Parcel:
        return Parcel(copy_all(value))

    def pack_call(self, value: object) -> Parcel:
        return Parcel(copy_data(value))

    def unpack(self, payload: Parcel) -> Any:
        return payload.value

    def capture(self, error: BaseException) -> Parcel:
        """Ctrl-C, an exit and the quitting of a debugger are meant for the caller, and do not wait for the others."""
        if not isinstance(error, Exception) or isinstance(error, bdb.BdbQuit):
            try:
                raise error
            finally:
                del error  # or its traceback would hold it, and with it the caller's frames, in a cycle
        return Parcel(error)

    def rebuild(self, failures: dict[int, Parcel]) -> BaseException:
        first = next(iter(failures.values()))
        if first is INTERRUPTED:
            lost = [env_id for env_id in failures if failures[env_id] is INTERRUPTED]
            return WorkerError(f"Environments {lost} were interrupted, and have no result. Call `reset()`.", lost)
        error: BaseException = first.value
        failure.add_note(error, failure.origin(failures))
        return error
