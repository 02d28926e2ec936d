from collections.abc import Callable, Collection, Mapping
from typing import Any, final

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike, NDArray

from spacecodec._codec.messages import Path
from spacecodec.wrappers._relay import Results

@final
class Normalizer:
    def __init__(self, space: Space[Any], paths: Collection[Path]) -> None: ...
    def __call__(
        self,
        batch: Any,
        statistics: Any,
        epsilon: float,
        clip: float | None,
        skipped: Any,
        env_ids: NDArray[np.int64],
    ) -> Any: ...
    def normalize(self, batch: Any, statistics: Any, epsilon: float, clip: float | None) -> Any: ...

def count_steps(wrapper: object, results: Results, agent: Any = None) -> tuple[dict[str, Any], Any] | None: ...
def scale_rewards(wrapper: object, results: Results, agent: Any = None) -> NDArray[np.float64] | None: ...

@final
class Clip:
    def __init__(self, low: ArrayLike, high: ArrayLike) -> None: ...
    def __call__(self, rows: NDArray[Any]) -> NDArray[Any]: ...

@final
class BoxActions:
    def __init__(
        self, space: Space[Any], functions: Mapping[Path, Callable[[Any], Any]], keeps_dtype: bool
    ) -> None: ...
    def __call__(self, actions: Any) -> Any: ...
