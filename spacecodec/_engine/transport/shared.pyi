from typing import final

from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._engine.transport.channel import Channel, Channels
from spacecodec._engine.transport.interface import Transport, WorkerEnd
from spacecodec._os.memory import MemoryFile
from spacecodec._os.system import Bell

@final
class SharedMemory:
    def __init__(self, geometry: Geometry) -> None: ...

@final
class Ring:
    def __init__(self, memory: SharedMemory, worker: int) -> None: ...

@final
class SharedTransport(Transport):
    def __init__(self, channels: Channels, geometry: Geometry, parent_bell: Bell) -> None: ...
    def dismiss(self) -> None: ...

@final
class SharedEnd(WorkerEnd):
    def __init__(
        self, geometry: Geometry, file: MemoryFile, channel: Channel, parent_bell: Bell, worker: int
    ) -> None: ...
