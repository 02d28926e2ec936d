"""Seeds for each worker's global random generators, of which a fork would otherwise give all the same copy."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import random
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_uses: dict[bytes, Iterator[int]] = {}
"""By a generator's state, how many vector environments have been made with it."""


class GlobalSeeds(NamedTuple):
    """Each follows from the state of the same generator in the parent, so that to seed one there is enough."""

    python: bytes
    numpy: bytes
    torch: bytes

    @classmethod
    def from_states(cls) -> GlobalSeeds:
        """For one vector environment. It draws nothing from the generators."""
        torch, python = sys.modules.get("torch"), _next_seed(random.getstate())
        numpy = _next_seed(np.random.get_state(legacy=False))  # noqa: NPY002
        return cls(python, numpy, _next_seed(torch.get_rng_state().numpy().tobytes()) if torch else _digest(numpy))

    def for_worker(self, worker: int, restart: int) -> GlobalSeeds:
        return GlobalSeeds(*(_digest((seed, worker, restart)) for seed in self))

    def seed_generators(self) -> None:
        random.seed(self.python)
        np.random.seed(np.frombuffer(self.numpy, "<u4"))  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.manual_seed(int.from_bytes(self.torch[:8], "little"))


def _next_seed(state: object) -> bytes:
    digest = _digest(state)
    return _digest((digest, next(_uses.setdefault(digest, itertools.count()))))


def _digest(value: object) -> bytes:
    return hashlib.blake2b(pickle.dumps(value, 4), digest_size=16).digest()
