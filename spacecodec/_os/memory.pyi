from typing import final

@final
class Region:
    @property
    def size(self) -> int: ...

def map_file(fd: int, size: int, offset: int = 0, private: bool = False) -> Region: ...
