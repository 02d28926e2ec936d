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

_uses: dict[int, Iterator[int]] = {}
"""By a generator's state, how many vector environments have been made with it."""


class GlobalSeeds(NamedTuple):
    """Each follows from the state of the same generator in the parent, so that to seed one there is enough."""

    python: int
    numpy: int
    torch: int

    @classmethod
    def from_states(cls) -> GlobalSeeds:
        """For one vector environment. It draws nothing from the generators."""
        torch, python = sys.modules.get("torch"), _next_seed(random.getstate())
        numpy = _next_seed(np.random.get_state(legacy=False))  # noqa: NPY002
        return cls(python, numpy, _next_seed(torch.get_rng_state().numpy().tobytes()) if torch else _digest(numpy))

    def for_worker(self, worker: int, restart: int) -> GlobalSeeds:
        """NumPy and torch use only 32 bits of a seed, and by counting up no two workers get the same."""
        return GlobalSeeds(*(_digest((seed, restart)) + worker for seed in self))

    def seed_generators(self) -> None:
        random.seed(self.python)
        np.random.seed(self.numpy % 2**32)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.manual_seed(self.torch)


def _next_seed(state: object) -> int:
    digest = _digest(state)
    return _digest((digest, next(_uses.setdefault(digest, itertools.count()))))


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(pickle.dumps(value, 4), digest_size=7).digest(), "big")
