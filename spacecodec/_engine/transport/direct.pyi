from collections.abc import Callable
from typing import final

from spacecodec._engine.protocol.batches import Batches
from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._engine.transport.interface import Transport, WorkerEnd

@final
class DirectEnd(WorkerEnd):
    is_dismissed: bool
    def __init__(self, batches: Batches) -> None: ...
    @property
    def thread(self) -> int: ...

@final
class DirectTransport(Transport):
    def __init__(self, geometry: Geometry, serve: Callable[[], None]) -> None: ...
    @property
    def end(self) -> DirectEnd: ...
