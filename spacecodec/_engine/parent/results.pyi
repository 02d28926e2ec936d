from typing import final

from spacecodec._engine.protocol.batches import RowFormats
from spacecodec._engine.protocol.handshake import Setup
from spacecodec._engine.transport.interface import Transport

@final
class FormatChooser:
    def __init__(self, formats: RowFormats) -> None: ...

@final
class LastResults:
    def __init__(self, transport: Transport, setup: Setup, copy: bool) -> None: ...
