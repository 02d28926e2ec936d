from collections import deque

from typing_extensions import disjoint_base

from spacecodec._engine.protocol.batches import Batches
from spacecodec._os.memory import MemoryFile

@disjoint_base
class Messenger:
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
    def forget(self, worker: int) -> None: ...

@disjoint_base
class WorkerEnd:
    @property
    def batches(self) -> Batches: ...
