from collections import deque
from collections.abc import Callable
from typing import final

from typing_extensions import disjoint_base

from spacecodec._engine.protocol.batches import Batches
from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._os.platform import MemoryFile

@disjoint_base
class MessageQueues:
    is_sending: bool
    @property
    def outbox(self) -> deque[tuple[int, bytes]]: ...
    @property
    def inbox(self) -> deque[tuple[int, bytes]]: ...
    def exchange(self, timeout: float, wanted: int) -> None: ...
    def send(self, worker: int, message: bytes) -> None: ...
    def forget(self, worker: int) -> None: ...

@disjoint_base
class Transport:
    @property
    def batches(self) -> Batches: ...
    @property
    def file(self) -> MemoryFile | None: ...
    def make_alarm(self) -> Callable[[], object]: ...
    def forget(self, worker: int) -> None: ...

@disjoint_base
class WorkerEnd:
    @property
    def batches(self) -> Batches: ...

@final
class DirectEnd(WorkerEnd):
    must_close: bool
    def __init__(self, batches: Batches) -> None: ...
    @property
    def thread(self) -> int: ...

@final
class DirectTransport(Transport):
    def __init__(self, geometry: Geometry, serve: Callable[[], None]) -> None: ...
    @property
    def end(self) -> DirectEnd: ...
