from collections.abc import Iterable
from typing import Any, final

import numpy as np
from numpy.typing import DTypeLike

from spacecodec._codec.node import LeafNode

@final
class ArrayLeaf(LeafNode):
    def __init__(self, shape: Iterable[int], dtype: DTypeLike, reads_as_scalar: bool) -> None: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
