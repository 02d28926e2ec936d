"""The attributes that have been set in each environment, which its replacement is to get too."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from spacecodec._engine.protocol.serializers import Serializer
from spacecodec._wire.pickling import UnportableError

_Function = TypeVar("_Function", bound=Callable[..., Any])


def sets_attribute(name_of: Callable[..., str | None]) -> Callable[[_Function], _Function]:
    """Marks a function for calls. `name_of` gets its arguments but the first, and says what that call sets, or None."""

    def mark(function: _Function) -> _Function:
        vars(function)["_name_of_attribute"] = name_of
        return function

    return mark


class AttributeLog:
    def __init__(self, serializer: Serializer) -> None:
        self._serializer = serializer
        self._started: dict[int, tuple[str, Any]] = {}
        self._latest: dict[int, dict[str, Any]] = defaultdict(dict)
        """By environment and name, in the order of setting, a snapshot of the call."""

    def note_start(self, function: Any, arguments: Sequence[tuple[Any, ...]], env_ids: Iterable[int]) -> None:
        name_of = getattr(function, "_name_of_attribute", lambda *_: None)
        self._started, snapshots = {}, dict[tuple[int, ...], Any]()
        for env_id, own in zip(env_ids, arguments, strict=True):
            if isinstance(name := name_of(*own), str):
                if (key := tuple(map(id, own))) not in snapshots:  # one value for all is kept once
                    snapshots[key] = self._serializer.snapshot((function, own))
                self._started[env_id] = name, snapshots[key]

    def note_successes(self, env_ids: Iterable[int]) -> None:
        started, self._started = self._started, {}
        for env_id in started.keys() & env_ids:
            name, call = started[env_id]
            self._latest[env_id].pop(name, None)
            self._latest[env_id][name] = call

    def payloads(self, env_id: int) -> dict[str, Any]:
        """By name, the payload of a function that gives the call."""
        payloads = {}
        for name, call in self._latest[env_id].items():
            try:
                payloads[name] = self._serializer.pack(call)
            except UnportableError as error:  # a connection that has since been closed
                message = f"The attribute {name!r} cannot be set again in environment {env_id}: {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        return payloads
