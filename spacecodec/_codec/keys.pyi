from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar, final

from spacecodec._codec.messages import Path
from spacecodec._codec.node import Node

_Part = TypeVar("_Part")

def normalize_keys(keys: Iterable[Hashable] | None) -> tuple[Hashable, ...] | None: ...
def resolve(
    root: _Part, keys: tuple[Hashable, ...], members_of: Callable[[_Part], Mapping[Hashable, _Part] | None]
) -> list[tuple[Path, _Part]]: ...

@final
class Gap(Node): ...
