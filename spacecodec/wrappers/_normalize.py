"""Observations with a running mean of 0 and variance of 1."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.wrappers.utils import RunningMeanStd

from spacecodec._codec.compile import Leaf, children, leaves, snapshot
from spacecodec._codec.flatten import Keys, assemble
from spacecodec._codec.messages import located, show
from spacecodec.errors import LayoutError
from spacecodec.vector.base.layer import Env
from spacecodec.wrappers._checks import is_floating, named, positive, require_any
from spacecodec.wrappers._numbers import Normalizer
from spacecodec.wrappers._wrapper import Wrapper


class NormalizeObservation(Wrapper):
    """Subtracts a running mean from observations and divides by a running deviation. The results are float32.

    Args:
        env: The vector environment.
        epsilon: What is added to the variance before its root is taken.
        clip: The most that a result may lie either side of 0.
        keys: The top-level keys or the paths of the leaves to normalise, which may then hold integers. For a Dict or a
            Tuple, as by default for the whole space, that is every leaf of floats in it. "state" is also the
            global state of a `ParallelVectorEnv`.

    Attributes:
        obs_rms: Gymnasium's `RunningMeanStd`. For a nested space there is one for each chosen leaf, nested alike.
        update_running_mean: Set it to False to freeze the statistics, as for an evaluation.
    """

    _update_running_mean = True
    _normalize_state: Normalizer | None = None

    def __init__(self, env: Env, epsilon: float = 1e-8, *, clip: float | None = None, keys: Keys = None) -> None:
        super().__init__(env)
        self.epsilon, self.clip = positive("epsilon", epsilon), None if clip is None else positive("clip", clip)
        space, limit = env.single_observation_space, self.clip or np.inf
        advice = " Leaves of integers are normalised only if `keys` names them."
        members, state = children(space) or {}, getattr(env, "single_state_space", None)
        has_state = keys is not None and state is not None and "state" not in members
        whole: Any = spaces.Dict([*members.items(), ("state", state)]) if has_state else space  # type: ignore[list-item]
        chosen = require_any(_chosen(whole, keys), self, space, "Box of floats", advice)
        boxes = {leaf.path: spaces.Box(-limit, limit, leaf.shape, np.float32) for leaf in chosen}
        self.single_observation_space = snapshot(space, leaves=boxes)
        self.obs_rms: Any = assemble(whole, (), {leaf.path: RunningMeanStd(shape=leaf.shape) for leaf in chosen})
        self.update_running_mean = True
        self._normalize = Normalizer(space, boxes)
        if has_state and "state" in self.obs_rms:
            self._normalize_state = Normalizer(spaces.Dict(state=whole["state"]), boxes)
            self._single_state_space = snapshot(whole, leaves=boxes)["state"]
        elif type(self).infos is NormalizeObservation.infos:
            self._relay.has_infos = False

    def observations(self, observations: Any) -> Any:
        """A batch, normalised. Unless the statistics are frozen, its rows enter them first."""
        skipped = self._relay.old_rows if self.update_running_mean else True
        return self._normalize(observations, self.obs_rms, self.epsilon, self.clip, skipped, self._relay.env_ids)

    def infos(self, infos: Any) -> Any:
        """The infos, with the global state normalised if `keys` names it. That in `final_info` enters no statistics."""
        if (normalize := self._normalize_state) is None:
            return infos
        skipped, arguments = self._relay.old_rows if self.update_running_mean else True, (self.epsilon, self.clip)
        infos = infos | normalize(infos, self.obs_rms, *arguments, skipped, self._relay.env_ids)
        if final := infos.get("final_info"):
            infos["final_info"] = final | normalize.normalize(final, self.obs_rms, *arguments)
        return infos

    def normalize(self, batch: Any) -> Any:
        """Observations of your own, or `{"state": states}`, with any leading axes or none. No statistics change."""
        is_state = isinstance(batch, dict) and list(batch) == ["state"]
        normalizer = self._normalize_state if is_state and self._normalize_state else self._normalize
        return normalizer.normalize(batch, self.obs_rms, self.epsilon, self.clip)


def _chosen(space: Space[Any], keys: Keys) -> list[Leaf]:
    chosen = {}
    for path, part in named(space, keys):
        found = [leaf for leaf in leaves(part) if (is_floating(leaf) if leaf.path else leaf.dtype is not None)]
        if keys is not None and not found:
            raise LayoutError(located(path, f"{show(part)} is not an array, and has no leaf of floats to normalise"))
        chosen.update({(*path, *leaf.path): leaf for leaf in found})
    return [leaf._replace(path=path) for path, leaf in chosen.items()]
