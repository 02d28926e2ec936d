"""Results in the form that Stable-Baselines3 gives them. This runs in the parent."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from typing import Any

import numpy as np
from gymnasium import Space
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from spacecodec._codec.compile import children, compile_space, leaves
from spacecodec._codec.messages import Path, misfit, show, within
from spacecodec._engine import Misfit, RowKind, Rows
from spacecodec.errors import EncodeError
from spacecodec.vector.base.driver import GymnasiumCollector


class Sb3Collector:
    """A list of infos, in which the end of an episode takes the place of the next one's start."""

    def __init__(self, observation_space: Space[Any]) -> None:
        self._space = observation_space
        self._may_have_strings = any(leaf.dtype is None for leaf in leaves(observation_space))
        self._rewards = GymnasiumCollector().rewards
        self._misfits: dict[int, Any] = {}
        """By environment, its last observation if that did not fit the space. The engine then has a blank one."""
        self._warned: set[Path] = set()

    def steps(self, rows: Rows) -> tuple[VecEnvStepReturn, dict[int, Any]]:
        """The result, and by environment the info of each reset in it."""
        rewards, terminations, truncations = rows.outcomes()
        earlier, pairs = self._misfits, self._note_misfits(rows)
        infos, reset_infos = [info if final is None else final for info, final in pairs], {}
        for row, observation in rows.final_observations():
            is_blank = row in earlier and rows.kinds()[row] & RowKind.RESTARTED
            infos[row]["terminal_observation"] = earlier[row] if is_blank else observation
            reset_infos[row] = pairs[row][0]
        rewards = self._rewards(rows, rewards)
        return (self._observations(rows), rewards.astype(np.float32), terminations | truncations, infos), reset_infos

    def resets(self, rows: Rows) -> tuple[VecEnvObs, list[Any]]:
        infos = [info for info, _ in self._note_misfits(rows)]
        return self._observations(rows), infos

    def _note_misfits(self, rows: Rows) -> list[tuple[Any, Any]]:
        """Returns each row's info and final info."""
        pairs, self._misfits = rows.info_list(), {}
        for row, (info, final) in enumerate(pairs):
            if type(info) is Misfit:
                self._misfits[row], pairs[row] = info.observation, (info.info, final)
        return pairs

    def _observations(self, rows: Rows) -> Any:
        batch = rows.observations()
        if self._misfits or self._may_have_strings:
            batch = self._mend(self._space, batch, self._misfits, ())
        return OrderedDict(batch) if type(batch) is dict else batch

    def _mend(self, space: Space[Any], batch: Any, given: dict[int, Any], path: Path) -> Any:
        """`batch` with the values `given` for some of its rows, and with strings as arrays."""
        nested = children(space)
        if nested is None:
            batch = self._mend_leaf(space, batch, given, path) if given else batch
            has_strings = type(batch) is tuple and all(isinstance(value, str) for value in batch)
            return np.array(batch) if has_strings else batch
        parts = {}
        for key, child in nested.items():
            values = {row: _member(value, (*path, key), row) for row, value in given.items()}
            parts[key] = self._mend(child, batch[key], values, (*path, key))
        return parts if isinstance(batch, dict) else tuple(parts.values())

    def _mend_leaf(self, space: Space[Any], batch: Any, given: dict[int, Any], path: Path) -> Any:
        tree, values, reason = compile_space(space), list(batch), None
        for row, value in given.items():
            try:
                (values[row],) = tree.stack([value])
            except EncodeError as error:
                values[row], reason = value, reason or f"{within(path, error)} It is from environment {row}."
        if reason is None:
            return tree.stack(values)
        try:
            stacked = np.stack(values)
        except (TypeError, ValueError) as error:
            raise EncodeError(reason) from error
        if path not in self._warned:
            self._warned.add(path)
            warnings.warn(f"An observation does not fit its space, and is passed on as it is. {reason}", stacklevel=2)
        return stacked


def _member(value: Any, path: Path, env_id: int) -> Any:
    try:
        return value[path[-1]]
    except (LookupError, TypeError):
        raise misfit(path, "this part of the observation", f"{show(value)} from environment {env_id}") from None
