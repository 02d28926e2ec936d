"""Observations as one flat array."""

from __future__ import annotations

from typing import Any

from spacecodec._codec.flatten import FlatForm, Keys
from spacecodec.wrappers._chain import Env
from spacecodec.wrappers._wrapper import Wrapper


class FlattenObservation(Wrapper):
    """Gives observations as one `(n, total)` array, as `flatten_batch` does with these `keys` and `one_hot`."""

    def __init__(self, env: Env, keys: Keys = None, one_hot: bool = True) -> None:
        super().__init__(env)
        self._form = FlatForm(self.env.single_observation_space, keys, one_hot)
        self.single_observation_space = self._form.flat_space()

    def observations(self, observations: Any) -> Any:
        """The flat form of a batch, with a row for each environment."""
        return self._form.flatten(observations)
