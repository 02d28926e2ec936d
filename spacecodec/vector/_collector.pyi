from typing import Any, final

from spacecodec._engine.parent.rows import Rows

@final
class GymnasiumCollector:
    def steps(self, rows: Rows) -> tuple[Any, Any, Any, Any, dict[str, Any]]: ...
    def resets(self, rows: Rows) -> tuple[Any, dict[str, Any]]: ...
