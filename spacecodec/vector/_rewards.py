"""Rewards that are vectors. The batch has room for a number only, so a vector travels among the infos."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from spacecodec._codec.messages import misfit
from spacecodec._engine.parent.rows import Rows

KEY = "spacecodec.reward"
"""Holds the vector, or None for a step that has no reward, in an environment that has not yet given one."""


class RewardShape:
    """The shape of the rewards, which the first one fixes."""

    def __init__(self) -> None:
        self.shape: tuple[int, ...] | None = None

    def batch(self, rows: Rows, numbers: NDArray[np.float64], vectors: Mapping[int, Any]) -> NDArray[np.float64]:
        """`vectors` has, by row, what came under KEY. The other rows' rewards are in `numbers`."""
        given = [vectors.get(row, number) for row, number in enumerate(numbers)]
        shapes = {row: reward.shape for row, reward in enumerate(given) if reward is not None}
        if self.shape is None:
            self.shape = next(iter(shapes.values()), None)
        if misfits := {row: shape for row, shape in shapes.items() if shape != self.shape}:
            row, shape = next(iter(misfits.items()))
            got = f"shape {shape} from environment {rows.env_id(row)}"
            error = misfit(("reward",), f"shape {self.shape}, as the first had", got, "Give all rewards one shape")
            rows.reject(list(misfits), error)
        batch = np.zeros((len(numbers), *(self.shape or ())))
        for row in shapes:
            batch[row] = given[row]
        return batch
