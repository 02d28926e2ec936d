from typing import final

from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._engine.transport.channels import Channel, Channels
from spacecodec._engine.transport.interface import Transport, WorkerEnd
from spacecodec._os.platform import MemoryFile
from spacecodec._os.system import Bell

@final
class SpinPolicy:
    def __init__(self, has_quota: bool = True) -> None: ...
    def note_collection(self, moment: float) -> None: ...
    def allows_spinning(self, moment: float, stalls: int) -> bool: ...

@final
class Signals: ...

@final
class SharedMemory:
    def __init__(self, geometry: Geometry) -> None: ...

@final
class RunQueue:
    def __init__(self, memory: SharedMemory, worker: int) -> None: ...

@final
class SharedTransport(Transport):
    def __init__(self, channels: Channels, geometry: Geometry, parent_bell: Bell, their_bell: Bell) -> None: ...
    def ask_to_close(self) -> None: ...

@final
class SharedEnd(WorkerEnd):
    def __init__(
        self, geometry: Geometry, file: MemoryFile, channel: Channel, parent_bell: Bell, worker: int
    ) -> None: ...
