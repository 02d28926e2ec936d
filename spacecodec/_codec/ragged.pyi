from collections.abc import Callable, Iterable
from typing import Any, final

from gymnasium import Space
from typing_extensions import disjoint_base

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

@disjoint_base
class CustomLeaf(LeafNode):
    def __init__(self, space: Space[Any] | None) -> None: ...

@disjoint_base
class RegisteredLeaf(CustomLeaf):
    def __init__(
        self, space: Space[Any] | None, stand_in: Tree, encode: Callable[[Any], Any], decode: Callable[[Any], Any]
    ) -> None: ...
