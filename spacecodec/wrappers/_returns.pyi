from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecodec.wrappers._results import Results

def count_steps(wrapper: object, results: Results) -> tuple[dict[str, NDArray[Any]], NDArray[np.bool_]] | None: ...
def scale_rewards(wrapper: object, results: Results) -> None: ...
