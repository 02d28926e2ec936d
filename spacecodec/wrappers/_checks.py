"""Checks of wrappers' arguments, and of the leaves that they are to change."""

from __future__ import annotations

import warnings
from typing import Any

from gymnasium import Space
from gymnasium.error import InvalidBound

from spacecodec._codec.compile import Leaf, children
from spacecodec._codec.flatten import Keys
from spacecodec._codec.messages import Path, show
from spacecodec._codec.node import normalize_keys, resolve
from spacecodec._wire.tensors import to_numpy
from spacecodec.errors import LayoutError


def named(space: Space[Any], keys: Keys) -> list[tuple[Path, Space[Any]]]:
    """The path and the part that each of `keys` picks, or without keys the whole."""
    paths = normalize_keys(tuple(keys) if isinstance(keys, (set, frozenset)) else keys)
    if paths == ():
        raise LayoutError("there is nothing to change: `keys` is empty")
    return [((), space)] if paths is None else resolve(space, paths, children)


def is_floating(leaf: Leaf) -> bool:
    return leaf.dtype is not None and leaf.dtype.kind == "f"


def require_any(chosen: list[Leaf], wrapper: object, space: Space[Any], wanted: str, advice: str = "") -> list[Leaf]:
    """`chosen`. If there are none, a plain space is refused, and a nested one passes through with a warning."""
    name = type(wrapper).__name__
    if not chosen and children(space) is None:
        raise TypeError(f"{name} requires a {wanted}, got {show(space)}")
    if not chosen:
        warnings.warn(f"{name} changes nothing, since no leaf of {show(space)} is a {wanted}.{advice}", stacklevel=3)
    return chosen


def number(name: str, value: Any) -> float:
    array = to_numpy(value)
    if array.size != 1 or array.dtype.kind not in "iuf":
        raise TypeError(f"`{name}` must be a number, got {show(value)}")
    return float(array.item())


def positive(name: str, value: Any) -> float:
    if not number(name, value) > 0:
        raise InvalidBound(f"`{name}` should be strictly positive. Received {value}")
    return number(name, value)
