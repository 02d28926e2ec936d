from collections.abc import Callable, Mapping
from typing import Any, final

from gymnasium import Space
from numpy.typing import ArrayLike, NDArray

from spacecodec._codec.messages import Path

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
