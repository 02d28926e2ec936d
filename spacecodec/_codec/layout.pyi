from collections.abc import Sequence
from typing import SupportsIndex, final

from spacecodec._codec.node import Tree

@final
class Layout:
    def __init__(self, tree: Tree, n: SupportsIndex | Sequence[SupportsIndex], ragged_bytes: int) -> None: ...
    @property
    def nbytes(self) -> int: ...
