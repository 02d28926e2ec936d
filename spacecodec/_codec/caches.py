"""Dicts as caches of a bounded size, which compiled code looks up without a call."""

from __future__ import annotations

from typing import Any


def remember(cache: dict[Any, Any], key: object, entry: object, limit: int) -> None:
    if len(cache) >= limit:
        for oldest in list(cache)[: 1 - limit]:  # in one step, as other threads use it too
            cache.pop(oldest, None)
    cache[key] = entry
