from typing import final

@final
class RowFormat: ...

@final
class RowFormats: ...
