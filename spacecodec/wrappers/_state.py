"""The stored form of a stack's running statistics. docs/saving.md describes it, and it must go on loading."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterable, Mapping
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
_UNSEEN = {"Wrapper", "VectorWrapper", "RecordEpisodeStatistics", "RecordTransitions", "RecordVideo", "HumanRendering"}
_UNSEEN |= {"VectorRewardWrapper", "NormalizeReward", "ClipReward", "TransformReward", "VectorizeTransformReward"}
_UNSEEN |= {"VectorActionWrapper", "ClipAction", "RescaleAction", "TransformAction", "VectorizeTransformAction"}
_UNSEEN |= {"DictInfoToList", "NumpyToTorch", "ArrayConversion", "_Tally"}  # the last is there during an evaluation
"""The wrappers of ours and of Gymnasium's that change no observation, so that a policy does not see them."""
_UNSEEN_LINE = "changes no observation"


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
    places = _places(wrapper)
    given, state = state, _as_if_of(wrapper, state, places)
    inner = [key for key in places if key.startswith("-")]
    if inner and not any(str(each).startswith("-") for each in (*given, *np.ravel(given["spaces"]))):
        warnings.warn(
            f"The state lacks the statistics beneath AgentsAsEnvs, so {inner} stay as they are.", stacklevel=3
        )
        places = {key: place for key, place in places.items() if key not in inner}
    _check_alike("statistics", list(state), list(places))
    numbers = {key: _numbers(key, state[key], place) for key, place in places.items()}
    names = [key.removesuffix(".count") for key in places if key.endswith(".count")]
    loaded = {name: mended({part: numbers[f"{name}.{part}"] for part in FRESH}, name) for name in names}
    for key, place in places.items():
        setattr(place.statistic, place.part, loaded[key.rpartition(".")[0]][place.part])


def _as_if_of(wrapper: Env, state: Mapping[str, Any], places: dict[str, _Place]) -> dict[str, Any]:
    """The statistics, by the numbers of this stack's wrappers, less those of unseen ones that it does not have."""
    if not isinstance(state, Mapping):
        raise TypeError(f"`load_state_dict` needs the dict that `state_dict` gave, got {show(state)}")
    if missing := [key for key in _HEADER if key not in state]:
        raise ValueError(f"This is not a dict that `state_dict` gave: it lacks {missing}, and has {show(list(state))}.")
    version, saved_wrappers, saved_spaces = (to_numpy(state[key]).tolist() for key in _HEADER)
    if version != VERSION:
        raise ValueError(f"The state has version {show(version)}, but this spacecodec reads version {VERSION} only.")
    saved, own = np.ravel(saved_wrappers).tolist(), _wrappers(wrapper)
    saved_lines, lines = list(map(str, np.ravel(saved_spaces))), _spaces(wrapper)
    if not any(line.startswith("-") for line in saved_lines):  # the line is optional
        lines = [line for line in lines if not line.startswith("-")]
    unseen = _UNSEEN | _declared_unseen(saved, saved_lines) | _declared_unseen(own, lines)
    if [name for name in saved if name not in unseen] != [name for name in own if name not in unseen]:
        raise ValueError(
            f"The wrappers differ in what a policy sees. From the inside out, the state is of {saved}, "
            f"and this stack is {own}."
        )
    keys = [str(key) for key in state if key not in _HEADER]
    ours = {label: number for number, label in _labels(own, places).items()}
    numbers = {number: ours.get(label) for number, label in _labels(saved, keys).items()}

    def renumbered(text: str) -> str:
        number, dot, rest = text.partition(".")
        return f"{numbers.get(number) or number}{dot}{rest}"

    _check_alike("spaces", list(map(renumbered, _seen(saved_lines))), _seen(lines))
    is_left_out = {key: numbers.get(key.partition(".")[0], "") is None for key in keys}
    return {renumbered(key): state[key] for key in keys if not is_left_out[key] or re.match(r"-\d+\.obs_rms", key)}


def _declared_unseen(names: list[str], lines: list[str]) -> set[str]:
    return {name for number, name in enumerate(names, 1) if f"{number}.{_UNSEEN_LINE}" in lines}


def _seen(lines: list[str]) -> list[str]:
    return [line for line in lines if not re.match(rf"[1-9]\d*\.(action|{_UNSEEN_LINE})", line)]


def _labels(names: list[str], keys: Iterable[str]) -> dict[str, tuple[str, int]]:
    """By number, a wrapper's name and how many before it have that. Beneath AgentsAsEnvs, its statistic's serves."""
    inner = {found[1]: found[2] for key in keys if (found := re.match(r"(-\d+)\.(\w+)", key))}
    named = [
        *sorted(inner.items(), key=lambda pair: int(pair[0])),
        *[(str(i), name) for i, name in enumerate(names, 1)],
    ]
    return {number: (name, [each for _, each in named[:i]].count(name)) for i, (number, name) in enumerate(named)}


def _is_unseen(cls: type) -> bool:
    methods = [
        getattr(cls, name, save) for name in ("observations", "reset", "reset_wait", "step", "step_wait", "recv")
    ]
    return next(filter(is_from_a_library, cls.__mro__)).__name__ in _UNSEEN and all(map(is_from_a_library, methods))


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
        if number and not is_from_a_library(type(layer)) and _is_unseen(type(layer)):
            lines.append(f"{number}.{_UNSEEN_LINE}")
        if paths := _columns(layer):
            lines.append(f"{number}.columns: {', '.join(map(spelled, paths))}")
    if beneath := list(every_layer(wrapper))[len(_inside_out(wrapper)) :]:
        seen = [type(layer).__name__ for layer in beneath[-2::-1] if not _is_unseen(type(layer))]
        lines.append(f"-.wrappers that change observations: {seen}")
    return lines


def _columns(layer: Env) -> list[Path]:
    """The leaves that a wrapper flattens, in an order that the flat space does not show."""
    if isinstance(layer, gymnasium.wrappers.vector.FlattenObservation):
        return [leaf.path for leaf in leaves(layer.env.single_observation_space)]
    return [path for form in vars(layer).values() if isinstance(form, FlatForm) for path in form.paths()]


def _lines(role: str, space: Space[Any]) -> list[str]:
    return [f"{role}{spelled(leaf.path)}: {described(leaf.space)}" for leaf in leaves(space)]
