from typing import final

@final
class Writer: ...
