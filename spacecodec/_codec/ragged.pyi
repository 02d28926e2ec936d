from collections.abc import Iterable
from typing import final

from spacecodec._codec.node import LeafNode, Tree

@final
class TextLeaf(LeafNode): ...

@final
class SequenceLeaf(LeafNode):
    def __init__(self, item: Tree) -> None: ...

@final
class StackLeaf(LeafNode):
    def __init__(self, item: Tree) -> None: ...

@final
class OneOfLeaf(LeafNode):
    def __init__(self, options: Iterable[Tree]) -> None: ...

@final
class GraphLeaf(LeafNode):
    def __init__(self, node: Tree, edge: Tree | None) -> None: ...
