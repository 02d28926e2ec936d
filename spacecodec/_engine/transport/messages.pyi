from typing import final

from spacecodec._engine.protocol.batches import Batches
from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._engine.transport.channels import Channel
from spacecodec._engine.transport.interface import MessageQueues, Transport, WorkerEnd
from spacecodec._wire.values import Writer

@final
class RowCopier:
    def __init__(self, batches: Batches, out: Writer | None) -> None: ...

@final
class MessageTransport(Transport):
    def __init__(self, messages: MessageQueues, geometry: Geometry, one_reply: bool) -> None: ...

@final
class MessageEnd(WorkerEnd):
    def __init__(self, geometry: Geometry, channel: Channel | None, env_ids: range) -> None: ...
    def open(self, message: bytes) -> None: ...
    def pop_replies(self) -> bytes: ...
