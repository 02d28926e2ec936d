from typing import final

from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._engine.transport.channel import Channel
from spacecodec._engine.transport.interface import Messenger, Transport, WorkerEnd

@final
class SharedMemory:
    def __init__(self, geometry: Geometry) -> None: ...

@final
class Ring:
    def __init__(self, memory: SharedMemory, worker: int) -> None: ...

@final
class SharedTransport(Transport):
    def __init__(self, messenger: Messenger, geometry: Geometry) -> None: ...
    def dismiss(self) -> None: ...

@final
class SharedEnd(WorkerEnd):
    def __init__(self, geometry: Geometry, fd: int, channel: Channel, worker: int) -> None: ...
