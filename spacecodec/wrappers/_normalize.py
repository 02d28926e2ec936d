"""Observations with a running mean of 0 and variance of 1."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.wrappers.utils import RunningMeanStd

from spacecodec._codec.compile import Leaf, children, leaves, snapshot
from spacecodec._codec.flatten import Keys, assemble
from spacecodec._codec.messages import located, show
from spacecodec._codec.node import normalize_keys, resolve
from spacecodec.errors import LayoutError
from spacecodec.vector.base.layer import Env
from spacecodec.wrappers._checks import is_floating, positive, require_any
from spacecodec.wrappers._numbers import Normalizer
from spacecodec.wrappers._wrapper import Wrapper


class NormalizeObservation(Wrapper):
    """Subtracts a running mean from observations and divides by a running deviation. The results are float32.

    Args:
        env: The vector environment.
        epsilon: What is added to the variance before its root is taken.
        clip: The most that a result may lie either side of 0.
        keys: The top-level keys or the paths of the leaves to normalise, which may then hold integers. For a Dict or a
            Tuple, as by default for the whole space, that is every leaf of floats in it.

    Attributes:
        obs_rms: Gymnasium's `RunningMeanStd`. For a nested space there is one for each chosen leaf, nested alike.
        update_running_mean: Set it to False to freeze the statistics, as for an evaluation.
    """

    _update_running_mean = True

    def __init__(self, env: Env, epsilon: float = 1e-8, *, clip: float | None = None, keys: Keys = None) -> None:
        super().__init__(env)
        self.epsilon, self.clip = positive("epsilon", epsilon), None if clip is None else positive("clip", clip)
        space, limit = env.single_observation_space, self.clip or np.inf
        advice = " Leaves of integers are normalised only if `keys` names them."
        chosen = require_any(_chosen(space, keys), self, space, "Box of floats", advice)
        boxes = {leaf.path: spaces.Box(-limit, limit, leaf.shape, np.float32) for leaf in chosen}
        self.single_observation_space = snapshot(space, leaves=boxes)
        self.obs_rms: Any = assemble(space, (), {leaf.path: RunningMeanStd(shape=leaf.shape) for leaf in chosen})
        self.update_running_mean = True
        self._normalize = Normalizer(space, boxes)

    def observations(self, observations: Any) -> Any:
        """A batch, normalised. Unless the statistics are frozen, its rows enter them first."""
        skipped = self._relay.old_rows if self.update_running_mean else True
        return self._normalize(observations, self.obs_rms, self.epsilon, self.clip, skipped, self._relay.env_ids)

    def normalize(self, batch: Any) -> Any:
        """Observations of your own, with any leading axes or none, normalised. The statistics stay as they are."""
        return self._normalize.normalize(batch, self.obs_rms, self.epsilon, self.clip)


def _chosen(space: Space[Any], keys: Keys) -> list[Leaf]:
    named = normalize_keys(tuple(keys) if isinstance(keys, (set, frozenset)) else keys)
    if named == ():
        raise LayoutError("there is nothing to normalise: `keys` is empty")
    chosen = {}
    for path, part in [((), space)] if named is None else resolve(space, named, children):
        found = [leaf for leaf in leaves(part) if (is_floating(leaf) if leaf.path else leaf.dtype is not None)]
        if named and not found:
            raise LayoutError(located(path, f"{show(part)} is not an array, and has no leaf of floats to normalise"))
        chosen.update({(*path, *leaf.path): leaf for leaf in found})
    return [leaf._replace(path=path) for path, leaf in chosen.items()]
