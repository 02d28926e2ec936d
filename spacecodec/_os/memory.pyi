from collections.abc import Hashable
from typing import final

@final
class MemoryFile:
    def __init__(self, handle: int, identity: Hashable) -> None: ...
    @property
    def handle(self) -> int: ...
    @property
    def identity(self) -> Hashable: ...

@final
class Region:
    @property
    def size(self) -> int: ...

def map_file(file: MemoryFile, size: int, offset: int = 0, private: bool = False) -> Region: ...
