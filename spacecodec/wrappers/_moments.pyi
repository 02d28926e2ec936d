from collections.abc import Collection
from typing import Any, final

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from spacecodec._codec.messages import Path

@final
class Normalizer:
    def __init__(self, space: Space[Any], paths: Collection[Path]) -> None: ...
    def __call__(
        self,
        batch: Any,
        statistics: Any,
        epsilon: float,
        clip: float | None,
        counted: NDArray[np.bool_] | slice | None,
    ) -> Any: ...
