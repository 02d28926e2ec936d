"""Dicts as caches of a bounded size, which compiled code looks up without a call."""

from __future__ import annotations

from typing import Any


def remember(cache: dict[Any, Any], key: object, entry: object, limit: int) -> None:
    if len(cache) >= limit:
        cache.pop(next(iter(cache)), None)
    cache[key] = entry
