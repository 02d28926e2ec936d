"""The running statistics that a wrapper holds, be it ours, Gymnasium's or a user's."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from spacecodec._codec.messages import Path
from spacecodec._codec.stored import spelled

FRESH = {"mean": 0.0, "var": 1.0, "count": 1e-4}
MENDED_COUNT = 1000.0
"""The elements of a statistic share its count, and under a large one those that start afresh would hardly move."""


def held_statistics(wrapper: object) -> dict[str, dict[str, Any]]:
    """Those in each attribute that has any, as `statistics_in` gives them."""
    return {name: found for name, value in vars(wrapper).items() if (found := statistics_in(value))}


def statistics_in(value: Any) -> dict[str, Any]:
    """Each `RunningMeanStd` in some dicts, tuples and lists, by its path as that is written."""
    return {spelled(path): statistic for path, statistic in _walk(value, (), set())}


def mended(saved: dict[str, Any], name: str) -> dict[str, Any]:
    """The parts of the statistic `name` as it holds them. What is NaN or infinite starts afresh, with a warning."""
    parts, most = {}, np.inf
    for part, fresh in FRESH.items():
        is_sound = np.isfinite(numbers := np.array(saved[part], np.float64))
        if not is_sound.all():
            key, broken = f"{name}.{part}", f"{(~is_sound).sum()} NaN or infinite of {is_sound.size}"
            warnings.warn(f"The saved {key!r} has {broken}, which start afresh.", RuntimeWarning, stacklevel=4)
            most = min(most, MENDED_COUNT if is_sound.any() else FRESH["count"])
        parts[part] = np.where(is_sound, numbers, fresh)[()]
    return parts | {"count": min(float(parts["count"]), most)}


def _walk(value: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    """They are known by the name of their class, which Stable-Baselines3 and Tianshou use too."""
    if any(cls.__name__ == "RunningMeanStd" for cls in type(value).__mro__):
        yield path, value
    elif isinstance(value, (dict, tuple, list)) and id(value) not in seen:
        seen.add(id(value))
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(member, (*path, key), seen)
