"""The stored form of a stack's running statistics. docs/saving.md describes it, and it must go on loading."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.wrappers.utils import RunningMeanStd

from spacecodec._codec.compile import ARRAYS, kind, leaves
from spacecodec._codec.containers import spelling
from spacecodec._codec.messages import Path, show
from spacecodec._wire.tensors import to_numpy
from spacecodec.wrappers._chain import Env, layers

VERSION = 1
_HEADER = ("version", "wrappers", "spaces")
_MOST_SHOWN = 6


def save(wrapper: Env) -> dict[str, Any]:
    numbers = {key: np.asarray(getattr(*place), np.float64).tolist() for key, place in _places(wrapper).items()}
    return {"version": VERSION, "wrappers": _wrappers(wrapper), "spaces": _spaces(wrapper), **numbers}


def load(wrapper: Env, state: Mapping[str, Any]) -> None:
    _check_header(wrapper, state)
    places = _places(wrapper)
    _check_alike("statistics", [key for key in state if key not in _HEADER], list(places))
    numbers = {key: _numbers(key, state[key], np.shape(getattr(*place))) for key, place in places.items()}
    for key, place in places.items():
        setattr(*place, numbers[key])


def _check_header(wrapper: Env, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"`load_state_dict` needs the dict that `state_dict` gave, got {show(state)}")
    if missing := [key for key in _HEADER if key not in state]:
        raise ValueError(f"This is not a dict that `state_dict` gave: it lacks {missing}, and has {show(list(state))}.")
    version, saved_wrappers, saved_spaces = (to_numpy(state[key]).tolist() for key in _HEADER)
    if version != VERSION:
        raise ValueError(f"The state has version {show(version)}, but this spacecodec reads version {VERSION} only.")
    if saved_wrappers != _wrappers(wrapper):
        raise ValueError(
            f"The wrappers differ. From the inside out, the state is of {saved_wrappers}, "
            f"and this stack is {_wrappers(wrapper)}."
        )
    _check_alike("spaces", np.ravel(saved_spaces).tolist(), _spaces(wrapper))


def _check_alike(subject: str, saved: list[Any], own: list[Any]) -> None:
    sides = {"the state": set(saved) - set(own), "this stack": set(own) - set(saved)}
    if differences := [f"Only {side} has: {_listed(only)}." for side, only in sides.items() if only]:
        raise ValueError(" ".join([f"The {subject} differ.", *differences]))


def _listed(items: set[Any]) -> str:
    more = f"; and {len(items) - _MOST_SHOWN} more" if len(items) > _MOST_SHOWN else ""
    return "; ".join(sorted(map(str, items))[:_MOST_SHOWN]) + more


def _numbers(key: str, value: Any, shape: tuple[int, ...]) -> Any:
    try:
        array = np.array(to_numpy(value) if hasattr(value, "shape") else value)
    except ValueError:
        array = np.array(None)
    is_empty = array.size == 0 and 0 in shape  # lists show no axis beyond an empty one
    if array.dtype.kind not in "iuf" or not (array.shape == shape or is_empty):
        raise ValueError(f"The state's {key!r} must be numbers of shape {shape}, got {show(value)}.")
    if not key.endswith(".mean") and (array < 0).any():
        raise ValueError(f"The state's {key!r} cannot be negative, got {show(value)}.")
    return float(array) if key.endswith(".count") else array.astype(np.float64).reshape(shape)[()]


def _inside_out(wrapper: Env) -> list[Env]:
    return list(layers(wrapper))[::-1]


def _wrappers(wrapper: Env) -> list[str]:
    return [type(layer).__name__ for layer in _inside_out(wrapper)[1:]]


def _places(wrapper: Env) -> dict[str, tuple[Any, str]]:
    """For each key, a statistic and the name of one of its attributes. Gymnasium's wrappers have theirs saved too."""
    return {
        f"{number}.{name}{_spelled(path)}.{part}": (statistic, part)
        for number, layer in enumerate(_inside_out(wrapper)[1:], 1)
        for name, value in vars(layer).items()
        if isinstance(value, RunningMeanStd) or name in ("obs_rms", "return_rms")
        for path, statistic in _statistics(value, ())
        for part in ("mean", "var", "count")
    }


def _statistics(nest: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if isinstance(nest, (dict, tuple)):
        for key, member in nest.items() if isinstance(nest, dict) else enumerate(nest):
            yield from _statistics(member, (*path, key))
    elif nest is not None:
        yield path, nest


def _spaces(wrapper: Env) -> list[str]:
    """A line for each leaf of the environments' spaces, and for each that a wrapper changes."""
    lines, before = [], set[str]()
    for number, layer in enumerate(_inside_out(wrapper)):
        own = [*_lines("observation", layer.single_observation_space), *_lines("action", layer.single_action_space)]
        own += [f"columns: {', '.join(map(_spelled, paths))}" for paths in [vars(layer).get("_columns")] if paths]
        lines += [f"{number}.{line}" for line in own if line not in before]
        before = set(own)
    return lines


def _lines(role: str, space: Space[Any]) -> list[str]:
    return [f"{role}{_spelled(leaf.path)}: {_described(leaf.space)}" for leaf in leaves(space)]


def _described(space: Any) -> str:
    """The bounds of a Box are left out, since releases of an environment change them."""
    cls = kind(space) or type(space)
    if cls in (spaces.Discrete, spaces.MultiDiscrete):
        sizes = space.n if cls is spaces.Discrete else space.nvec
        return f"{cls.__name__} {np.asarray(sizes).tolist()} from {np.asarray(space.start).tolist()}"
    return f"{cls.__name__} {space.dtype.name} {list(map(int, space.shape))}" if cls in ARRAYS else cls.__name__


def _spelled(path: Path) -> str:
    return "".join(f"[{spelling(key)}]" for key in path)
