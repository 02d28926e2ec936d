"""Whether what a wrapper has made of a batch has the nesting and the shapes that its spaces declare."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from gymnasium import Space, spaces

from spacecodec._codec.compile import ARRAYS, children, kind
from spacecodec._codec.messages import Path, misfit, show
from spacecodec._wire.tensors import to_numpy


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


def check_rewards(wrapper: Any, rewards: Any, count: int) -> None:
    for batch in rewards.values() if isinstance(rewards, Mapping) else [rewards]:
        if (_shape_of(batch) or ())[:1] != (count,):
            raise misfit((), f"{count} rewards", show(batch), f"{type(wrapper).__name__} must return one for each row")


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
