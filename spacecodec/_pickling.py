"""Pickles that keep the identity of classes between a parent and its workers.

cloudpickle sends a class of `__main__` or of a function by value. A forked process already has that class, and
a second copy would defeat `isinstance`, `except` and the comparison of enums. So such a class travels as its name
and address, and its definition is used only where the receiver cannot tell which of its own classes is meant.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import socket
from collections.abc import Iterator
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

from spacecodec._foreign import is_torch

_sent: WeakKeyDictionary[type, tuple[bytes, bytes | None]] = WeakKeyDictionary()  # a token, and the definition
_found: WeakValueDictionary[bytes, type] = WeakValueDictionary()  # by token


class UnportableError(pickle.PickleError):
    """A value cannot be pickled, or its pickle cannot be rebuilt."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            return _find_class, (_name(obj), id(obj), *_introduce(obj))
        return super().reducer_override(obj)


class _HandlePickler(_Pickler):
    """Passes connections and shared tensors as handles, as a `multiprocessing` pipe does."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, (Connection, socket.socket)) or (is_torch(obj) and obj.is_shared()):
            return pickle.loads, (bytes(ForkingPickler.dumps(obj)),)
        return super().reducer_override(obj)


def dumps(value: object, handles: bool = False) -> bytes:
    """With `handles`, the pickle is for one receiver on this machine."""
    file = io.BytesIO()
    try:
        # Protocol 5 would keep a read-only array read-only, where Gymnasium's pipes hand over a writable one.
        (_HandlePickler if handles else _Pickler)(file, 4).dump(value)
    except Exception as error:
        raise UnportableError(f"a {type(value).__name__} cannot be pickled: {error!r}") from error
    return file.getvalue()


def loads(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise UnportableError(f"a pickled value cannot be rebuilt: {error!r}") from error


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}".replace("__mp_main__.", "__main__.")


def _introduce(cls: type) -> tuple[bytes, bytes | None]:
    if cls not in _sent:
        token, definition = os.urandom(16), None
        with contextlib.suppress(Exception):  # the receiver may well manage without
            definition = cloudpickle.dumps(cls)
        _sent[cls], _found[token] = (token, definition), cls
    return _sent[cls]


def _find_class(name: str, address: int, token: bytes, definition: bytes | None) -> type:
    cls = _found.get(token)
    if cls is None:
        last = name.rpartition(".")[2]
        namesakes = {id(other): other for other in _all_classes() if other.__name__ == last and _name(other) == name}
        if address in namesakes:
            cls = namesakes[address]
        elif len(namesakes) == 1:
            (cls,) = namesakes.values()
        elif definition is not None:
            cls = pickle.loads(definition)
        else:
            raise pickle.UnpicklingError(f"the class {name} does not exist here and cannot be pickled")
        _found[token] = cls
        _sent.setdefault(cls, (token, definition))
    return cls


def _all_classes() -> Iterator[type]:
    seen, stack = set(), [object]
    while stack:
        for cls in type.__subclasses__(stack.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                stack.append(cls)
                yield cls
