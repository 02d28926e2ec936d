"""Choosing the leaves of a space that a wrapper changes, and the space that results."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces

from spacecodec._codec.compile import Leaf, children
from spacecodec._codec.messages import Path, show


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


def with_leaves(space: Any, replacements: Mapping[Path, Space[Any]], path: Path = ()) -> Any:
    """A space like `space`, but with other leaves at those paths."""
    nested = children(space)
    if nested is None:
        return replacements.get(path, space)
    result = copy.copy(space)
    members = {key: with_leaves(member, replacements, (*path, key)) for key, member in nested.items()}
    result.spaces = members if isinstance(space, spaces.Dict) else tuple(members.values())
    return result
