"""What stands in for a pickle when the receiver is in the same process.

A parcel holds a copy, so that sender and receiver are as far apart as two processes would be. What cannot be copied
goes as itself, and so does an environment, for a debugger to look into.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import random
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import gymnasium
import numpy as np

from spacecodec._wire.pickling import UnportableError
from spacecodec._wire.tensors import is_torch

STATES = (np.ndarray, bytearray, np.random.Generator, np.random.RandomState, random.Random)

_numbers = itertools.count()
_parcels: WeakValueDictionary[int, Parcel] = WeakValueDictionary()


class Parcel:
    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Any) -> None:
        self.value = value


class Referring(bytes):
    """Packed values that have the numbers of parcels among them. It keeps those alive."""

    parcels: list[Parcel]


def deposit(value: object, owner: list[Parcel]) -> int:
    """The number of a new parcel, which lasts as long as it is in `owner`. No number is given twice."""
    owner.append(Parcel(copy_all(value)))
    _parcels[number := next(_numbers)] = owner[-1]
    return number


def fetch(number: int) -> Any:
    """Like a pickle, a parcel gives a new value each time."""
    if (parcel := _parcels.get(number)) is None:
        raise UnportableError("a value that was left in a parcel is gone")
    return copy_all(parcel.value)


def copy_all(value: Any) -> Any:
    return _copy(value, lambda _: True)


def copy_data(value: Any) -> Any:
    """New containers, records, arrays and random generators round the same other objects."""
    return _copy(value, lambda item: isinstance(item, STATES) or is_torch(item))


def _copy(value: Any, is_copied: Callable[[Any], bool]) -> Any:
    """The members of containers are dealt with one by one, so that one which refuses does not hold back the rest."""
    copies: dict[int, Any] = {}
    seen, stack = {}, [value]
    while stack:
        item = stack.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, gymnasium.Env):
            copies[id(item)] = item
        elif (members := _members(item)) is not None:
            stack.extend(members)
        else:
            copies[id(item)] = _deep_copy(item, {}) if is_copied(item) else item
    return _deep_copy(value, copies)


def _deep_copy(value: Any, copies: dict[int, Any]) -> Any:
    with contextlib.suppress(Exception):
        return copy.deepcopy(value, copies)
    return value


def _members(value: Any) -> Iterable[Any] | None:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, (list, tuple, set, frozenset, deque)):
        return value
    if type(value) is np.ndarray and value.dtype == object:
        return value.flat
    if type(value) is types.SimpleNamespace:
        return vars(value).values()
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return None
