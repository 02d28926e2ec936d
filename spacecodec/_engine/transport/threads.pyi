from queue import SimpleQueue
from typing import Any, final

from spacecodec._engine.protocol.batches import Batches
from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._engine.transport.interface import Transport, WorkerEnd

@final
class ThreadTransport(Transport):
    def __init__(self, geometry: Geometry, inboxes: list[SimpleQueue[Any]]) -> None: ...
    @property
    def ends(self) -> list[ThreadEnd]: ...

@final
class ThreadEnd(WorkerEnd):
    def __init__(self, parents: Batches, inbox: SimpleQueue[Any], replies: SimpleQueue[Any]) -> None: ...
    def skip_the_rest(self) -> None: ...
