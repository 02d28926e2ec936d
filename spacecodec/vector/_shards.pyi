from typing import Any, final

from spacecodec._codec.node import Tree
from spacecodec._engine import Driver, Rows

OUTCOMES: Tree

@final
class ShardDriver(Driver): ...

@final
class ShardCollector:
    def __init__(self, shards: tuple[range, ...]) -> None: ...
    def steps(self, rows: Rows) -> tuple[Any, Any, Any, Any, Any]: ...
    def resets(self, rows: Rows) -> tuple[Any, Any]: ...
