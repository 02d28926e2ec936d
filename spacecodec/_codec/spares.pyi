from typing import final

@final
class Lease: ...

@final
class Spares:
    def __init__(self, leaves: int, least: int = ...) -> None: ...
