from typing import final

from spacecodec._engine.protocol.batches import Batches
from spacecodec._engine.protocol.handshake import Geometry
from spacecodec._engine.transport.channel import Channel
from spacecodec._engine.transport.interface import Messenger, Transport, WorkerEnd
from spacecodec._wire.stream import Writer

@final
class Mirror:
    def __init__(self, batches: Batches, out: Writer | None) -> None: ...

@final
class MessageTransport(Transport):
    def __init__(self, messenger: Messenger, geometry: Geometry, one_reply: bool) -> None: ...

@final
class MessageEnd(WorkerEnd):
    def __init__(self, geometry: Geometry, channel: Channel | None, env_ids: range) -> None: ...
    def open(self, message: bytes) -> None: ...
    def take_replies(self) -> bytes: ...
