from typing import Any, final

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray
from typing_extensions import disjoint_base

from spacecodec._codec.messages import Path

@disjoint_base
class Segment:
    @property
    def path(self) -> Path: ...
    @property
    def width(self) -> int: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    def bounds(self) -> tuple[NDArray[Any], NDArray[Any]]: ...
    def restore(self, columns: NDArray[Any], leading: tuple[int, ...]) -> Any: ...

@final
class RowSegment(Segment):
    def __init__(self, path: Path, space: Space[Any]) -> None: ...

@disjoint_base
class ArraySegment(Segment):
    def __init__(self, path: Path, space: Space[Any]) -> None: ...

@final
class OneHotSegment(ArraySegment): ...

def fill(
    segments: list[Segment], tuples: dict[Path, int], batch: object, batch_dims: int, width: int, dtype: np.dtype[Any]
) -> NDArray[Any]: ...
