"""How the caller is told of the engine's environments. One that is a shard is several environments to the caller."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from spacecodec.errors import WorkerError


@dataclass
class Names:
    noun: str
    shards: tuple[range, ...] | None = None

    def some(self, ids: Iterable[int]) -> str:
        return f"{self.noun}s {list(ids)}"

    def error(self, message: str, ids: Iterable[int], exitcode: int | None = None) -> WorkerError:
        return WorkerError(message, [row for i in ids for row in self.shards[i]] if self.shards else ids, exitcode)

    def unreadable(self, ids: list[int], cause: BaseException) -> WorkerError:
        error = self.error(f"the result of {self.noun} {ids[0]} cannot be rebuilt in this process: {cause}", ids)
        error.__cause__ = cause
        return error

    def origin(self, ids: Iterable[int]) -> str:
        first, *others = ids
        return f"Raised in {self.noun} {first}." + (f" {self.some(others).capitalize()} failed too." if others else "")
