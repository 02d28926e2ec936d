from collections.abc import Iterable
from typing import final

from spacecodec._codec.node import Leaf, Tree

@final
class TextLeaf(Leaf): ...

@final
class SequenceLeaf(Leaf):
    def __init__(self, item: Tree) -> None: ...

@final
class StackLeaf(Leaf):
    def __init__(self, item: Tree) -> None: ...

@final
class OneOfLeaf(Leaf):
    def __init__(self, options: Iterable[Tree]) -> None: ...

@final
class GraphLeaf(Leaf):
    def __init__(self, node: Tree, edge: Tree | None) -> None: ...
