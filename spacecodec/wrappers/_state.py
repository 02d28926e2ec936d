"""The stored form of a stack's running statistics. docs/saving.md describes it, and it must go on loading."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from itertools import product
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorWrapper
from numpy.typing import NDArray

from spacecodec._codec.compile import leaves
from spacecodec._codec.flatten import FlatForm
from spacecodec._codec.messages import Path, show
from spacecodec._codec.stored import described, spelled
from spacecodec._wire.tensors import to_numpy
from spacecodec.vector.base.layer import Env, every_layer, is_from_a_library, layers
from spacecodec.vector.base.statistics import FRESH, held_statistics, mended

VERSION = 1
_HEADER = ("version", "wrappers", "spaces")
_MOST_SHOWN = 6


class _Place(NamedTuple):
    statistic: Any
    part: str
    may_grow: bool

    def get(self) -> NDArray[np.float64]:
        return to_numpy(getattr(self.statistic, self.part)).astype(np.float64)


def save(wrapper: Env) -> dict[str, Any]:
    numbers = {key: place.get().tolist() for key, place in _places(wrapper).items()}
    return {"version": VERSION, "wrappers": _wrappers(wrapper), "spaces": _spaces(wrapper), **numbers}


def load(wrapper: Env, state: Mapping[str, Any]) -> None:
    _check_header(wrapper, state)
    places = _places(wrapper)
    inner = [key for key in places if key.startswith("-")]
    if inner and not any(str(key).startswith("-") for key in state):
        warnings.warn(
            f"The state lacks the statistics beneath AgentsAsEnvs, so {inner} stay as they are.", stacklevel=3
        )
        places = {key: place for key, place in places.items() if key not in inner}
    _check_alike("statistics", [key for key in state if key not in _HEADER], list(places))
    numbers = {key: _numbers(key, state[key], place) for key, place in places.items()}
    names = [key.removesuffix(".count") for key in places if key.endswith(".count")]
    loaded = {name: mended({part: numbers[f"{name}.{part}"] for part in FRESH}, name) for name in names}
    for key, place in places.items():
        setattr(place.statistic, place.part, loaded[key.rpartition(".")[0]][place.part])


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


def _numbers(key: str, value: Any, place: _Place) -> Any:
    try:
        array = np.array(to_numpy(value) if hasattr(value, "shape") else value)
    except ValueError:
        array = np.array(None)
    shape = place.get().shape or (array.shape if place.may_grow else ())
    is_empty = array.size == 0 and 0 in shape  # lists show no axis beyond an empty one
    if array.dtype.kind not in "iuf" or not (array.shape == shape or is_empty):
        raise ValueError(f"The state's {key!r} must be numbers of shape {shape}, got {show(value)}.")
    if place.part != "mean" and ((array < 0) & np.isfinite(array)).any():
        raise ValueError(f"The state's {key!r} must be 0 or more, got {show(value)}.")
    return array.reshape(shape)


def _inside_out(wrapper: Env) -> list[Env]:
    return list(layers(wrapper))[::-1]


def _wrappers(wrapper: Env) -> list[str]:
    return [type(layer).__name__ for layer in _inside_out(wrapper)[1:]]


def _places(wrapper: Env) -> dict[str, _Place]:
    """By key, where each number lies. Gymnasium's wrappers and a user's have their statistics saved too."""
    places, last = {}, len(_wrappers(wrapper))
    for number, layer in sorted((last - depth, layer) for depth, layer in enumerate(every_layer(wrapper))):
        if not isinstance(layer, VectorWrapper):
            continue
        if layer is not wrapper and (method := _own_method(layer)):
            raise TypeError(
                f"{type(layer).__name__} has a `{method}` of its own, which the wrappers round it would skip. "
                "Put it outermost, or keep its state in a RunningMeanStd."
            )
        for name, statistics in held_statistics(layer).items():
            for (path, statistic), part in product(statistics.items(), FRESH):
                # A user's `RunningMeanStd()` takes its shape from the first rows that it gets.
                may_grow = part != "count" and not is_from_a_library(type(layer))
                places[f"{number}.{name}{path}.{part}"] = _Place(statistic, part, may_grow)
    return places


def _own_method(layer: Env) -> str | None:
    methods = {name: getattr(type(layer), name, save) for name in ("state_dict", "load_state_dict")}
    return next((name for name, method in methods.items() if not is_from_a_library(method)), None)


def _spaces(wrapper: Env) -> list[str]:
    """A line for each leaf of the environments' spaces, and of each space that a wrapper changes."""
    lines, before = [], dict[str, set[str]]()
    for number, layer in enumerate(_inside_out(wrapper)):
        for role, space in {"observation": layer.single_observation_space, "action": layer.single_action_space}.items():
            if set(own := _lines(role, space)) != before.get(role):
                lines += [f"{number}.{line}" for line in own]
                before[role] = set(own)
        if paths := _columns(layer):
            lines.append(f"{number}.columns: {', '.join(map(spelled, paths))}")
    return lines


def _columns(layer: Env) -> list[Path]:
    """The leaves that a wrapper flattens, in an order that the flat space does not show."""
    if isinstance(layer, gymnasium.wrappers.vector.FlattenObservation):
        return [leaf.path for leaf in leaves(layer.env.single_observation_space)]
    return [path for form in vars(layer).values() if isinstance(form, FlatForm) for path in form.paths()]


def _lines(role: str, space: Space[Any]) -> list[str]:
    return [f"{role}{spelled(leaf.path)}: {described(leaf.space)}" for leaf in leaves(space)]
