from collections.abc import Hashable
from typing import Any, NamedTuple, TypeAlias, final, type_check_only

import numpy as np
from numpy.typing import NDArray

from spacecodec._codec.node import Tree
from spacecodec._engine import Rows
from spacecodec.vector.base.arguments import Ids
from spacecodec.vector.base.front_end import FrontEnd

_Rewards: TypeAlias = dict[Any, NDArray[np.float64]]
_Flags: TypeAlias = dict[Any, NDArray[np.bool_]]
_Step: TypeAlias = tuple[dict[Any, Any], _Rewards, _Flags, _Flags, dict[Any, Any]]

@type_check_only
class _Steps(NamedTuple):
    observations: dict[Any, Any]
    rewards: _Rewards
    terminations: _Flags
    truncations: _Flags
    infos: dict[Any, Any]
    env_ids: NDArray[np.int64]
    @property
    def is_first(self) -> NDArray[np.bool_]: ...
    @property
    def is_transition(self) -> NDArray[np.bool_]: ...

@type_check_only
class ResultsByAgent(FrontEnd):
    def step(self, actions: Any) -> _Step: ...  # type: ignore[override]
    def step_wait(self, timeout: float | None = None) -> _Step: ...  # type: ignore[override]
    def recv(  # type: ignore[override]
        self, batch_size: int | None = None, timeout: float | None = None, *, env_ids: Ids = None
    ) -> _Steps: ...

@final
class ParallelCollector:
    repeats_last: bool
    masks: list[Any] | None
    def __init__(self, trees: dict[Hashable, Tree], num_envs: int, states: Tree | None, copy: bool) -> None: ...
    @property
    def agent_flags(self) -> NDArray[np.bool_]: ...
    @property
    def agent_kinds(self) -> bytearray: ...
    @property
    def own_flags(self) -> NDArray[np.bool_]: ...
    def steps(self, rows: Rows) -> _Step: ...
    def resets(self, rows: Rows) -> tuple[Any, dict[Any, Any]]: ...

def with_row(row: int, rows: Any, one: Any) -> Any: ...
def interleave(*arrays: Any) -> Any: ...
def split_by_agent(tree: Tree, actions: Any, agents: list[Any], count: int) -> dict[Any, Any]: ...
def infos_by_row(
    infos: dict[Any, Any], agents: list[Any], states: Tree | None, is_real: NDArray[np.bool_]
) -> dict[str, Any]: ...
