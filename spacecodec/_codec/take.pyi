from collections.abc import Callable
from typing import Any

from spacecodec._codec.node import Tree

def map_rows(tree: Tree, function: Callable[..., Any], *batches: Any) -> Any: ...
