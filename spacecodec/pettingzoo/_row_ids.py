"""The ids and the arguments of `AgentsAsEnvs`'s rows, as those of their environments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from numpy.typing import ArrayLike, NDArray

from spacecodec._codec.messages import show
from spacecodec._engine.protocol.batches import check_ids
from spacecodec.vector import _arguments
from spacecodec.vector._arguments import Ids, Options


class RowIds:
    def __init__(self, num_envs: int, num_agents: int) -> None:
        self._num_rows, self._num_agents = num_envs * num_agents, num_agents

    def rows(self, env_ids: ArrayLike) -> NDArray[np.int64]:
        return (np.asarray(env_ids, np.int64)[:, None] * self._num_agents + np.arange(self._num_agents)).ravel()

    def checked(self, rows: Ids) -> list[int]:
        return list(check_ids(rows, self._num_rows))

    def owners(self, rows: list[int]) -> list[int]:
        """The environments of `rows`, each once."""
        return list(dict.fromkeys(row // self._num_agents for row in rows))

    def whole(self, given: Ids) -> list[int]:
        """The same, for rows that must be all of theirs."""
        rows = self.checked(given)
        env_ids = self.owners(rows)
        if self.rows(env_ids).tolist() != rows:
            raise ValueError(
                f"An environment's {self._num_agents} agents step and reset together, so its rows must all be there, "
                f"in order. Got the rows {show(rows)}."
            )
        return env_ids

    def spread(self, given: Ids, call: Callable[[list[int]], Sequence[Any]]) -> tuple[Any, ...]:
        """`call` has a result for each of the environments, and this has one for each of the rows."""
        rows = self.checked(given)
        env_ids = self.owners(rows)
        results = dict(zip(env_ids, call(env_ids), strict=True))
        return tuple(results[row // self._num_agents] for row in rows)

    def gather(self, name: str, values: Sequence[Any], rows: list[int]) -> list[Any]:
        """The inverse, for values that go to the environments."""
        found: dict[int, Any] = {}
        for row, value in zip(rows, _arguments.one_each(name, values, len(rows)), strict=True):
            first = found.setdefault(row // self._num_agents, value)
            if first is not value and not data_equivalence(first, value, exact=True):
                raise ValueError(f"`{name}` has both {show(first)} and {show(value)} for the rows of one environment")
        return list(found.values())

    def reset_arguments(self, seed: Any, options: Options, count: int) -> dict[str, Any]:
        """For a reset of `count` rows. An integer seed, or one dict of options, is for the environments as it is."""
        if _arguments.is_one_each(options):
            options = list(_arguments.one_each("options", options, count))[:: self._num_agents]
        elif isinstance(options, Mapping) and "reset_mask" in options:
            env_ids = self.whole(_arguments.masked(options["reset_mask"], self._num_rows))
            options = {**options, "reset_mask": np.isin(np.arange(self._num_rows // self._num_agents), env_ids)}
        if np.iterable(seed) and not isinstance(seed, str):
            seed = _arguments.one_each("seed", seed, count)[:: self._num_agents]  # type: ignore[arg-type]
        return {"seed": seed, "options": options}
