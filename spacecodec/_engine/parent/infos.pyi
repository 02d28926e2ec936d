from typing import final

from spacecodec._engine.protocol.formats import RowFormats

@final
class SteadyRows: ...

@final
class Column: ...

@final
class InfoBatch: ...

@final
class FormatChooser:
    def __init__(self, formats: RowFormats) -> None: ...
