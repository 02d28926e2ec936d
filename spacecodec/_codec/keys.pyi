from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from spacecodec._codec.messages import Path

_Part = TypeVar("_Part")

def normalize_keys(keys: Iterable[Hashable] | None) -> tuple[Hashable, ...] | None: ...
def resolve(
    root: _Part, keys: tuple[Hashable, ...], members_of: Callable[[_Part], Mapping[Hashable, _Part] | None]
) -> list[tuple[Path, _Part]]: ...
