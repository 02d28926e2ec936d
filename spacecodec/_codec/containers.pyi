from collections.abc import Hashable, Iterable
from typing import final

from spacecodec._codec.node import Node

@final
class DictNode(Node):
    def __init__(
        self, keys: Iterable[Hashable], children: Iterable[Node], stored_order: list[tuple[str, int]] | None = None
    ) -> None: ...

@final
class TupleNode(Node):
    def __init__(self, children: Iterable[Node]) -> None: ...

def spelling(key: Hashable) -> str: ...
