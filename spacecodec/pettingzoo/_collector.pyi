from collections.abc import Hashable, Iterable
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from spacecodec._codec.node import Tree
from spacecodec._engine.parent.rows import Rows

@final
class ParallelCollector:
    def __init__(self, agents: Iterable[Hashable], states: Tree | None, copy: bool) -> None: ...
    @property
    def endings(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]: ...
    def steps(self, rows: Rows) -> tuple[Any, Any, Any, Any, dict[Any, Any]]: ...
    def resets(self, rows: Rows) -> tuple[Any, dict[Any, Any]]: ...
