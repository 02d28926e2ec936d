import sys
from typing import final

@final
class Lease:
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...

@final
class Spares:
    def __init__(self, leaves: int, least: int = ...) -> None: ...
