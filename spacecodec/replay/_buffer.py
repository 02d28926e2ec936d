"""The replay buffer as users see it: its arguments, and the batches that it gives."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium import Space
from numpy.typing import ArrayLike, NDArray

from spacecodec._codec.messages import show, show_size
from spacecodec._codec.stored import label
from spacecodec._codec.table import Table
from spacecodec._os.storage import Storage
from spacecodec.errors import LayoutError
from spacecodec.replay import _directory
from spacecodec.replay._draws import draw
from spacecodec.replay._ring import LINK, Ring
from spacecodec.vector.base.arguments import Ids

_MOST = 1_000_000_000  # of transitions and of environments, so that a slot's number has 32 bits
_PACKED_BYTES = 64  # the least that a leaf of no fixed size takes


class Transitions(NamedTuple):
    """What `sample` returns. The target for a value is `rewards + discounts * value(next_observations)`."""

    observations: Any
    actions: Any
    rewards: NDArray[np.float64]
    next_observations: Any
    terminations: NDArray[np.bool_]
    truncations: NDArray[np.bool_]
    discounts: NDArray[np.float64]
    extras: dict[str, Any]
    weights: NDArray[np.float64]
    ids: NDArray[np.int64]


class Sequences(NamedTuple):
    """What `sample_sequences` returns. Where `mask` is false, the id is -1 and every other field is blank."""

    observations: Any
    actions: Any
    rewards: NDArray[np.float64]
    next_observations: Any
    terminations: NDArray[np.bool_]
    truncations: NDArray[np.bool_]
    discounts: NDArray[np.float64]
    extras: dict[str, Any]
    weights: NDArray[np.float64]
    ids: NDArray[np.int64]
    mask: NDArray[np.bool_]


class ReplayBuffer:
    """The last `capacity` transitions of `num_envs` environments, with each observation stored once.

    `observation_space` and `action_space` are those of one environment, and `extras` names spaces for what else goes
    with an action. With a `directory` it lies in files there, and not in RAM. Threads may share it.
    """

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        capacity: int,
        num_envs: int = 1,
        *,
        extras: Mapping[str, Space[Any]] | None = None,
        directory: str | os.PathLike[str] | None = None,
        seed: int | np.random.SeedSequence | np.random.Generator | None = None,
    ) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        self.capacity, self.num_envs = _count("capacity", capacity), _count("num_envs", num_envs)
        if not isinstance(extras, Mapping | None) or not all(isinstance(name, str) for name in extras or {}):
            raise TypeError(f"`extras` must be a dict of spaces by their names, got {show(extras)}")
        storage, named = Storage(directory), dict(extras or {})
        observations = Table({"observations": observation_space}, self.capacity + 2 * self.num_envs, storage)
        choices = Table({"actions": action_space, "extras": named}, self.capacity, storage)
        _allocate([observations, choices], self.capacity, storage)
        bits = np.random.PCG64(np.random.default_rng(seed).integers(2**63, size=4))
        self._ring = Ring(observations, choices, self.capacity, self.num_envs, bits)

    def __len__(self) -> int:
        return self._ring.count

    def __reduce__(self) -> NoReturn:
        raise TypeError("A ReplayBuffer serves one process, and cannot be pickled or copied. Use `save` and `load`.")

    def start(self, observations: Any, env_ids: Ids = None) -> None:
        """Open an episode in each of `env_ids`, or in all, with its first observation. A running one is cut off."""
        self._ring.start(observations, env_ids)

    def add(
        self,
        actions: Any,
        rewards: ArrayLike,
        next_observations: Any,
        terminations: ArrayLike,
        truncations: ArrayLike,
        env_ids: Ids = None,
        extras: Mapping[str, Any] | None = None,
    ) -> None:
        """Add a step to the episode of each of `env_ids`, or of all. If anything does not fit, nothing changes.

        `next_observations` are where the steps led. Where `terminations` or `truncations` is true, that is an episode's
        last, and `start` must open the next. `extras` has a batch for each of the buffer's.
        """
        self._ring.add(actions, rewards, next_observations, (terminations, truncations), env_ids, extras)

    def sample(
        self, n: int, *, n_step: int = 1, gamma: float = 0.99, stack: int | None = None, beta: float | None = None
    ) -> Transitions:
        """Draw `n` transitions with replacement, as new arrays.

        A reward is the sum of up to `n_step`, discounted by `gamma`. With `stack`, an observation has so many frames.
        With `beta` the draw is in proportion to priority, and that is the exponent of the weights.
        """
        frames = 0 if stack is None else _count("stack", stack)
        return Transitions._make(self._draw(n, 0, _count("n_step", n_step), gamma, frames, beta))

    def sample_sequences(self, n: int, length: int, *, gamma: float = 0.99, beta: float | None = None) -> Sequences:
        """Draw `n` runs of up to `length` steps of one episode each, whose starts are drawn as by `sample`."""
        fields = self._draw(n, _count("length", length), 1, gamma, 0, beta)
        return Sequences._make((*fields, fields[-1] >= 0))

    def _draw(self, n: int, length: int, n_step: int, gamma: float, frames: int, beta: float | None) -> Any:
        beta = None if beta is None else _number("beta", beta, 100)
        return draw(self._ring, _count("n", n, 0), length, n_step, _number("gamma", gamma, 1), frames, beta)

    def set_priorities(self, ids: ArrayLike, priorities: ArrayLike) -> None:
        """Give these `priorities` to the transitions with a batch's `ids`, unless they have since been overwritten."""
        self._ring.set_priorities(ids, priorities)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the buffer into the directory `path`. What was saved there before stays whole until this is."""
        self._ring.alone(_directory.save, Path(path).expanduser())

    def load(self, path: str | os.PathLike[str]) -> None:
        """Replace the transitions, priorities and generator by those saved at `path`, of which the newest are kept."""
        self._ring.alone(_directory.load, Path(path).expanduser())

    def _to_files(self) -> dict[str, bytes]:
        return self._ring.alone(_directory.to_files)

    def _from_files(self, files: dict[str, bytes]) -> None:
        self._ring.alone(_directory.from_files, files)


def _count(name: str, value: Any, least: int = 1) -> int:
    is_whole = type(value) is int or hasattr(value, "__index__") or (isinstance(value, float) and value % 1 == 0)
    if not is_whole or isinstance(value, bool):
        raise TypeError(f"`{name}` must be a whole number, got {show(value)}")
    if not least <= value <= _MOST:
        raise ValueError(f"`{name}` must be from {least} to {_MOST:,}, got {show(value)}")
    return int(value)


def _number(name: str, value: float, most: float) -> float:
    if value is None or not 0 <= value <= most:
        raise ValueError(f"`{name}` must be a number from 0 to {most}, got {show(value)}")
    return value


def _allocate(tables: list[Table], capacity: int, storage: Storage) -> None:
    sizes = {
        label(leaf.path): table.usual * (leaf.packed_size if leaf.packed_size >= 0 else _PACKED_BYTES)
        for table in tables
        for leaf in table.tree.leaves
    }
    size, room = sum(sizes.values()) + capacity * (LINK.itemsize + 8), storage.room()
    if size > room:
        largest = max(sizes, key=sizes.__getitem__, default="")
        place = "RAM" if storage.directory is None else f"the disk of {storage.directory}"
        raise LayoutError(
            f"The replay buffer needs {show_size(size)}, and {place} has room for {show_size(room)}. The largest leaf, "
            f"{largest}, takes {show_size(sizes.get(largest, 0))}. Lower the `capacity`"
            + (", or give a `directory` to keep it in files." if storage.directory is None else ".")
        )
    for table in tables:
        table.grow(table.usual)
