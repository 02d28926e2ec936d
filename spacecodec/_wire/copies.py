"""Copies, which keep a caller and an environment in one process as far apart as a pickle keeps two processes.

What cannot be copied goes as itself, and so does an environment, for a debugger to look into.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import itertools
import random
import sys
import types
from collections import UserDict, UserList, deque
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
import numpy as np

from spacecodec._wire.pickling import UnportableError
from spacecodec._wire.tensors import is_torch

ATOMS = frozenset([type(None), bool, int, float, str])
STATES = (np.ndarray, bytearray, np.random.Generator, np.random.BitGenerator, np.random.RandomState, random.Random)

_numbers = itertools.count()
_kept: WeakValueDictionary[int, Callable[[], Any]] = WeakValueDictionary()


class BytesWithCopies(bytes):
    """Packed values that have the numbers of copies among them. It keeps those alive."""

    copies: list[object]


def keep_copy(value: object, owner: list[object]) -> int:
    """A number for `read_copy`, which is good for as long as `owner` lasts. No number is given twice."""
    _kept[number := next(_numbers)] = read = functools.partial(copy_all, copy_all(value))
    owner.append(read)
    return number


def read_copy(number: int) -> Any:
    """As from a pickle, each read gives a new value."""
    if (read := _kept.get(number)) is None:
        raise UnportableError("a value that was kept as a copy is gone")
    return read()


def copy_all(value: Any) -> Any:
    return _copy(value, lambda _: True)


def copy_data(value: Any) -> Any:
    """New containers, records, arrays and random generators round the same other objects."""
    generator = getattr(sys.modules.get("torch"), "Generator", ())
    return _copy(value, lambda item: isinstance(item, (STATES, generator)) or is_torch(item))


def _copy(value: Any, is_copied: Callable[[Any], bool]) -> Any:
    """Members are copied before their containers, so that one which refuses does not hold back the rest."""
    if type(value) in ATOMS or (type(value) is dict and ATOMS.issuperset(map(type, (*value, *value.values())))):
        return copy.copy(value)
    leaves: list[Any] = []
    containers: list[Any] = []
    _sort(value, {}, leaves, containers)
    copies = {id(leaf): leaf for leaf in leaves if isinstance(leaf, gymnasium.Env) or not is_copied(leaf)}
    for item in leaves + containers:
        copies[id(item)] = _copy_one(item, copies)
    return copies[id(value)]


def _sort(item: Any, seen: dict[int, Any], leaves: list[Any], containers: list[Any]) -> None:
    if id(item) not in seen:
        seen[id(item)] = item
        members = None if isinstance(item, gymnasium.Env) else _members(item)
        for member in members or ():
            _sort(member, seen, leaves, containers)
        (leaves if members is None else containers).append(item)


def _copy_one(item: Any, copies: dict[int, Any]) -> Any:
    size = len(copies)
    with contextlib.suppress(Exception):
        return copy.deepcopy(item, copies)
    while len(copies) > size:  # some of these are half made
        copies.popitem()
    # A dict whose attributes are its keys trips `deepcopy` with a KeyError, and on Python 3.10 `copy` too.
    for make_twin in (copy.copy, type(item)) if isinstance(item, dict) else ():
        with contextlib.suppress(Exception):
            twin = make_twin(item)
            twin.update({key: copies.get(id(member), member) for key, member in item.items()})
            return twin
    return item


def _members(value: Any) -> list[Any] | None:
    """What a container or a record holds, attributes included. None for anything else."""
    if isinstance(value, dict):
        members = [*value, *dict.values(value)]
    elif isinstance(value, (list, tuple, set, frozenset, deque)):
        members = list(value)
    elif type(value) is np.ndarray and value.dtype == object:
        members = list(value.flat)
    elif dataclasses.is_dataclass(type(value)):
        members = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    elif isinstance(value, (types.SimpleNamespace, UserDict, UserList)):
        members = []
    else:
        return None
    return [*members, *(vars(value).values() if type(value).__dictoffset__ else ())]
