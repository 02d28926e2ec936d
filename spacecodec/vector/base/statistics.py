"""The running statistics that a wrapper holds, be it ours, Gymnasium's or a user's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from spacecodec._codec.messages import Path
from spacecodec._codec.node import spelling


def held_statistics(wrapper: object) -> dict[str, dict[str, Any]]:
    """Those in each attribute that has any, as `statistics_in` gives them."""
    return {name: found for name, value in vars(wrapper).items() if (found := statistics_in(value))}


def statistics_in(value: Any) -> dict[str, Any]:
    """Each `RunningMeanStd` in some dicts, tuples and lists, by its path as that is written."""
    return {spelled(path): statistic for path, statistic in _walk(value, (), set())}


def spelled(path: Path) -> str:
    return "".join(f"[{spelling(key)}]" for key in path)


def _walk(value: Any, path: Path, seen: set[int]) -> Iterator[tuple[Path, Any]]:
    """They are known by the name of their class, which Stable-Baselines3 and Tianshou use too."""
    if any(cls.__name__ == "RunningMeanStd" for cls in type(value).__mro__):
        yield path, value
    elif isinstance(value, (dict, tuple, list)) and id(value) not in seen:
        seen.add(id(value))
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(member, (*path, key), seen)
