"""Checks of wrappers' arguments, of the leaves that they are to change, and of what they make of them."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces
from gymnasium.error import InvalidBound
from gymnasium.vector import VectorEnv

from spacecodec._codec.compile import ARRAYS, Leaf, children, kind
from spacecodec._codec.messages import Path, misfit, show
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector.base.front_end import CommonMethods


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


def require_partial_resets(env: VectorEnv[Any, Any, Any]) -> None:
    """One that ignores the mask resets every environment, and no row shows that."""
    if not _knows_reset_mask(env, set()):
        raise ValueError(
            f"{type(env).__name__} is not known to honour `reset_mask`, and may reset all of its environments. Reset "
            'them all or, if it does honour the mask, say so with `envs.unwrapped.metadata["reset_mask"] = True`.'
        )


def _knows_reset_mask(env: VectorEnv[Any, Any, Any], seen: set[int]) -> bool:
    """Whether it says so, or one of its methods names the mask, or it is made of vector environments that do."""
    if isinstance(env, CommonMethods) or "reset_mask" in env.metadata:
        return bool(env.metadata.get("reset_mask", True))
    seen.add(id(env))
    methods = [inspect.unwrap(each) for cls in type(env).__mro__ for each in vars(cls).values() if callable(each)]
    if any("reset_mask" in (*each.co_consts, *each.co_varnames) for each in _codes(methods)):
        return True
    members = [each for value in vars(env).values() for each in (value if type(value) in (list, tuple) else [value])]
    inner = [each.unwrapped for each in members if isinstance(each, VectorEnv) and id(each.unwrapped) not in seen]
    return bool(inner) and all(_knows_reset_mask(each, seen) for each in inner)


def _codes(functions: list[Any]) -> list[Any]:
    return [function.__code__ for function in functions if inspect.isfunction(function)]


def fits(space: Space[Any], batch: Any, count: int) -> bool:
    return _misfit(space, batch, count) is None


def fits_actions(wrapper: Any, batch: Any, count: int) -> bool:
    return _misfit(wrapper.single_action_space, batch, count, is_loose=True) is None


def check_observations(wrapper: Any, batch: Any, count: int) -> None:
    """As in Gymnasium, a wrapper may have set only its batched space."""
    found = _misfit(wrapper.single_observation_space, batch, count)
    if found and _misfit(wrapper.observation_space, batch, count, skipped_axes=1):
        raise misfit(*found, f"Give {type(wrapper).__name__} the `single_observation_space` of what it returns")


def check_actions(wrapper: Any, batch: Any, count: int) -> None:
    if found := _misfit(wrapper.env.single_action_space, batch, count, is_loose=True):
        raise misfit(*found, f"{type(wrapper).__name__} must pass on actions that fit the `action_space` beneath it")


def _misfit(
    space: Any, batch: Any, count: int, path: Path = (), *, is_loose: bool = False, skipped_axes: int = 0
) -> tuple[Path, str, str] | None:
    """Where the nesting or a shape of `count` rows is first not that of `space`, what was expected, and what came.

    With `is_loose`, further keys and axes of length 1 may come or go.
    """
    nested = children(space)
    if nested is None and kind(space) in ARRAYS:
        expected, shape = (count, *map(int, space.shape[skipped_axes:])), _shape_of(batch)
        if shape != expected and not (is_loose and shape is not None and _squeezed(shape) == _squeezed(expected)):
            return path, f"a batch of shape {expected}", f"shape {shape}" if shape else show(batch)
    elif isinstance(space, spaces.Dict) and nested is not None:
        keys = set(batch) if isinstance(batch, Mapping) else None
        if keys is None or not (keys >= set(nested) if is_loose else keys == set(nested)):
            return path, f"a dict with the keys {show(list(nested))}", show(batch if keys is None else list(batch))
    elif nested is not None and not (isinstance(batch, (tuple, list)) and len(batch) == len(nested)):
        return path, f"a tuple of {len(nested)} batches", show(batch)
    for key, member in (nested or {}).items():
        if found := _misfit(member, batch[key], count, (*path, key), is_loose=is_loose, skipped_axes=skipped_axes):
            return found
    return None


def _shape_of(batch: Any) -> tuple[int, ...] | None:
    try:
        return tuple(batch.shape if hasattr(batch, "shape") else to_numpy(batch).shape)
    except ValueError:  # its rows differ
        return None


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
