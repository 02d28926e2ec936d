from typing import final

from spacecodec._codec.node import Tree

@final
class Layout:
    def __init__(self, tree: Tree, n: int, ragged_bytes: int) -> None: ...
    @property
    def nbytes(self) -> int: ...
