"""Spaces as text, and ragged values as JSON. Users' files hold these forms, so they must not change."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces import GraphInstance

from spacecodec._codec.compile import ARRAYS, kind, leaves, members_of
from spacecodec._codec.messages import Path, show
from spacecodec._codec.node import DictNode, Node, Tree, spelling
from spacecodec._codec.ragged import CustomLeaf, RegisteredLeaf


def spelled(path: Path) -> str:
    return "".join(f"[{spelling(key)}]" for key in path)


def described(space: Any) -> str:
    """The bounds of a Box are left out, since releases of an environment change them."""
    cls = kind(space) or type(space)
    if cls in (spaces.Discrete, spaces.MultiDiscrete):
        sizes = space.n if cls is spaces.Discrete else space.nvec
        return f"{cls.__name__} {np.asarray(sizes).tolist()} from {np.asarray(space.start).tolist()}"
    return f"{cls.__name__} {space.dtype.name} {list(map(int, space.shape))}" if cls in ARRAYS else cls.__name__


def label(path: Path) -> str:
    """Such as "observations['image']"."""
    return f"{path[0]}{spelled(path[1:])}"


def describe(parts: Mapping[str, Space[Any]]) -> dict[str, str]:
    """Each leaf of some named spaces, by its label."""
    return {label((name, *leaf.path)): _line(leaf.space) for name in parts for leaf in leaves(parts[name])}


def _line(space: Space[Any]) -> str:
    inner = [describe({"": member}) for member in members_of(space) if member is not None]
    return described(space) + "".join(f" ({', '.join(sorted(map(' '.join, each.items()))).strip()})" for each in inner)


def check_alike(given: Mapping[str, Any], own: Mapping[str, str], source: str) -> None:
    for name in {**own, **given}:
        if given.get(name) != own.get(name):
            raise ValueError(
                f"The spaces differ: {name} is {own.get(name, 'absent')} in the buffer, "
                f"and {given.get(name, 'absent')} in {source}."
            )


def as_stored(part: Any) -> Any:
    """A copy of a leaf that packs the same bytes, but takes and gives a registered space's values as `encode` did."""
    if type(part) in (list, tuple):
        return type(part)(map(as_stored, part))
    if not isinstance(part, Node | Tree):
        return part
    cls, arguments = as_stored(part.__reduce__())
    if cls is DictNode:
        arguments = [key if type(key) in (str, int) else spelling(key) for key in arguments[0]], *arguments[1:]
    elif issubclass(cls, CustomLeaf):
        arguments = (None, arguments[1], lambda value: value, lambda value: value) if cls is RegisteredLeaf else (None,)
    return cls(*arguments)


def to_line(value: Any) -> bytes:
    return json.dumps(_tagged(value), ensure_ascii=False).encode(errors="surrogatepass") + b"\n"


def from_line(line: bytes) -> Any:
    return json.loads(line.decode(errors="surrogatepass"), object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if value is None or type(value) in (str, np.str_, bool, int, float):
        return value
    if type(value) is list:
        return list(map(_tagged, value))
    if type(value) in (tuple, GraphInstance):
        return {"tuple": list(map(_tagged, value))}
    if type(value) is dict:
        return {"dict": [[_tagged(key), _tagged(member)] for key, member in value.items()]}
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        tag = "array" if type(value) is np.ndarray else "scalar"
        return {tag: [value.dtype.str, value.shape, base64.b64encode(value.tobytes()).decode()]}
    raise TypeError(
        f"A saved buffer has no pickles, so it cannot hold {show(value)}. Use spacecodec.register on its space."
    )


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, body),) = tagged.items()
    if tag in ("tuple", "dict"):
        return tuple(body) if tag == "tuple" else dict(body)
    array = np.frombuffer(base64.b64decode(body[2]), body[0]).reshape(body[1])
    return array if tag == "array" else array[()]
