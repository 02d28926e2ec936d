from typing import final

@final
class Column: ...

@final
class InfoBatch: ...
