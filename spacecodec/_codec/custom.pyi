from collections.abc import Callable
from typing import Any

from gymnasium import Space
from typing_extensions import disjoint_base

from spacecodec._codec.node import LeafNode, Tree

@disjoint_base
class CustomLeaf(LeafNode):
    def __init__(self, space: Space[Any] | None) -> None: ...

@disjoint_base
class RegisteredLeaf(CustomLeaf):
    def __init__(
        self, space: Space[Any] | None, stand_in: Tree, encode: Callable[[Any], Any], decode: Callable[[Any], Any]
    ) -> None: ...
