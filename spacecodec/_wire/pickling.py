"""Pickles that keep the identity of classes between a parent and its workers.

cloudpickle sends a class of `__main__`, or of a function, by value. The receiver often has that class already, and
a second copy would defeat `isinstance`, `except` and the comparison of enums. So each such class gets a random
token, which both sides learn at a fork or when the class is first sent, and which is tried before its definition.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import socket
import sys
from collections.abc import Callable, Sequence
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

from spacecodec._wire.tensors import is_torch

_CONNECTIONS = connection._ConnectionBase, socket.socket  # on Windows, a Pipe is no Connection

_tokens: WeakKeyDictionary[type, bytes] = WeakKeyDictionary()
_classes: WeakValueDictionary[bytes, type] = WeakValueDictionary()
_definitions: WeakKeyDictionary[type, bytes | None] = WeakKeyDictionary()


class UnportableError(pickle.PickleError):
    """A value cannot be pickled, or its pickle cannot be rebuilt."""

    path: tuple[str, ...] = ()
    """The steps to the part of a value that is at fault, each as it is written. A message shows the first few."""

    def __str__(self) -> str:
        return f"{''.join(self.path[:9])}: {super().__str__()}" if self.path else super().__str__()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, handles: bool, kept: list[Any] | None) -> None:
        # Protocol 5 would keep a read-only array read-only, where Gymnasium's pipes hand over a writable one.
        super().__init__(file, 4)
        self._handles, self._kept = handles, kept

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and _has_no_module(obj):
            name = obj.__qualname__ if _in_main(obj.__qualname__) is obj else None
            return _find_class, (_token(obj), name, _definition(obj))
        if self._handles and (isinstance(obj, _CONNECTIONS) or (is_torch(obj) and obj.is_shared())):
            if self._kept is None:
                return pickle.loads, (bytes(ForkingPickler.dumps(obj)),)
            self._kept.append(obj)
            return _Unshipper, (len(self._kept) - 1,)
        return super().reducer_override(obj)


def dumps(value: object, handles: bool = False, kept: list[Any] | None = None) -> bytes:
    """With `handles`, connections and shared tensors go as handles, for one receiver on this machine."""
    file = io.BytesIO()
    try:
        _Pickler(file, handles, kept).dump(value)
    except MemoryError:
        raise
    except Exception as error:
        raise UnportableError(f"a {type(value).__name__} cannot be pickled: {error!r}") from error
    return file.getvalue()


def loads(data: bytes) -> Any:
    try:
        return pickle.loads(data)
    except Exception as error:
        raise UnportableError(f"a pickled value cannot be rebuilt: {error!r}") from error


def snapshot(value: object, handles: bool) -> Callable[[], Any]:
    """A function that gives `value` as it is now. The handles stay out of its pickle, so it can be sent many times."""
    kept: list[Any] = []
    return functools.partial(_load_snapshot, dumps(value, handles, kept), kept)


def _load_snapshot(data: bytes, handles: Sequence[Any]) -> Any:
    return _Unshipper(data, handles).load()


def prepare_to_fork() -> None:
    """Give a token to each class that needs one, for the child to inherit."""
    seen, stack = set(), [object]
    while stack:
        for cls in type.__subclasses__(stack.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                stack.append(cls)
                if _has_no_module(cls):
                    with contextlib.suppress(TypeError):  # its metaclass makes it unhashable
                        _token(cls)


def ship(
    functions: Sequence[Callable[[], Any]], is_handle: Callable[[Any], bool]
) -> tuple[list[bytes], tuple[Any, ...]]:
    """A cloudpickle of each function, and the handles in them, which only their own library can pass on."""
    pickles: list[bytes] = []
    handles: list[Any] = []
    for function in functions:
        file = io.BytesIO()
        shipper = _Shipper(file, is_handle, handles)
        shipper.dump(function)
        shipper.dump(tuple(shipper.tokens))
        pickles.append(file.getvalue())
    return pickles, tuple(handles)


def unship(pickles: list[bytes], handles: Sequence[Any]) -> list[Callable[[], Any]]:
    """The functions that `ship` was given. One that cannot be loaded tries again, and raises, when it is called."""

    def load(data: bytes) -> Callable[[], Any]:
        try:
            return _load_shipped(data, handles)
        except Exception:
            return lambda: _load_shipped(data, handles)()

    return list(map(load, pickles))


class _Shipper(cloudpickle.Pickler):  # type: ignore[misc]
    """Classes go as cloudpickle sends them, and `tokens` lists them for the receiver to learn."""

    def __init__(self, file: io.BytesIO, is_handle: Callable[[Any], bool], handles: list[Any]) -> None:
        super().__init__(file, 4)
        self._is_handle, self._handles = is_handle, handles
        self.tokens: list[tuple[bytes, type]] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and _has_no_module(obj):
            self.tokens.append((_token(obj), obj))
        elif self._is_handle(obj):
            self._handles.append(obj)
            return _Unshipper, (len(self._handles) - 1,)
        return super().reducer_override(obj)


class _Unshipper(pickle.Unpickler):
    """In a pickle, a call of this class stands for the handle of that number."""

    def __init__(self, data: bytes, handles: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._handles = handles

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._handles.__getitem__ if found is _Unshipper else found


def _load_shipped(data: bytes, handles: Sequence[Any]) -> Callable[[], Any]:
    unshipper = _Unshipper(data, handles)
    function: Callable[[], Any] = unshipper.load()
    for token, cls in unshipper.load():
        _learn(token, cls)
    return function


def _has_no_module(cls: type) -> bool:
    return getattr(cls, "__module__", None) == "__main__" or "<locals>" in cls.__qualname__


def _in_main(name: str) -> Any:
    found: Any = sys.modules["__main__"]
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def _token(cls: type) -> bytes:
    if cls not in _tokens:
        _learn(os.urandom(16), cls)
    return _tokens[cls]


def _learn(token: bytes, cls: type) -> None:
    _classes[token] = cls
    _tokens.setdefault(cls, token)


def _definition(cls: type) -> bytes | None:
    if cls not in _definitions:
        try:
            _definitions[cls] = cloudpickle.dumps(cls)
        except Exception:  # the receiver may well manage without
            _definitions[cls] = None
    return _definitions[cls]


def _find_class(token: bytes, name: str | None, definition: bytes | None) -> type:
    cls = _classes.get(token)
    if cls is None and name is not None:
        cls = _in_main(name)
    if not isinstance(cls, type):
        if definition is None:
            raise pickle.UnpicklingError("a class in it does not exist in this process and cannot be pickled")
        cls = pickle.loads(definition)
    _learn(token, cls)
    return cls
