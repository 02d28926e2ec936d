"""How a worker starts.

1. It makes its environments, and sends the parent a description of each.
2. The front end looks at those, and decides on a Setup.
3. The parent sends a WorkerConfig with that Setup, and the worker begins to serve requests.

A replacement is not asked for descriptions, and gets its WorkerConfig at once. A process that did not inherit its
`env_fns` from a fork gets them in a message before all this, or after its config if it is a replacement.
"""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium.vector import AutoresetMode

from spacecodec._codec.codec import Buffer
from spacecodec._codec.node import Tree
from spacecodec._os.platform import MemoryFile
from spacecodec._os.processes import is_handle
from spacecodec._os.system import receive_memory
from spacecodec._wire.pickling import ship

EnvFn = Callable[[], Any]
Descriptions = list[tuple[bool, Any]]
"""For each of a worker's environments, whether it works, and the payload of its description or failure."""


class Setup(NamedTuple):
    """The trees are compiled in the parent, so a worker needs none of the parent's registrations."""

    observations: Tree
    outcomes: Tree
    """The arrays that a result has beside its observation, such as a reward."""
    actions: Tree
    autoreset_mode: AutoresetMode
    batch_infos: bool = False
    """Whether infos are to be batched, for which tensors become arrays and dicts of any class plain ones."""
    keeps_misfits: bool = False
    """Whether an observation that does not fit its space leaves a blank row, and a Misfit in place of its info."""
    driver_options: Any = None
    shards: tuple[range, ...] | None = None
    """The rows of each environment, if each takes and gives a batch. Otherwise each has one row, that of its id."""


class Geometry(NamedTuple):
    """Where things lie in the memory. A worker that cannot unpickle its Setup still needs this, to say so."""

    env_ranges: list[range]
    shards: tuple[range, ...] | None
    buffers: int
    """Of observations."""
    ends: tuple[int, ...]
    """Of the observations, outcomes, actions, infos, finish times, step times, ring places, row kinds and statuses."""
    observation_columns: list[tuple[int, int]]
    """The offset of each array leaf's column, and the size of a row."""
    outcome_columns: list[tuple[int, int]]
    action_room: int
    request_room: int
    reply_room: int


class Replacement(NamedTuple):
    """What an environment gets of the lost one whose place it takes."""

    seed: int | None
    """For its first reset."""
    attributes: dict[str, Any]
    """By name, the payload of a function that gives the call which last set it."""


class WorkerConfig(NamedTuple):
    packed_setup: Any
    geometry: Geometry
    replacements: dict[int, Replacement]


class ShippedEnvFns(list[EnvFn]):
    """A process's `env_fns`. A fork inherits them; any other gets a tuple of their handles, and then `message`.

    They are pickled while the process is being started, the one time that a `multiprocessing` lock allows it. But a
    large argument would block `Process.start` for ever if the child died before reading it.
    """

    message: bytes | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        pickles, handles = ship(self, lambda value: type(value) is Buffer or is_handle(value))
        self.message = pickle.dumps(pickles)
        return tuple, (handles,)


def receive_config(channel: Any) -> tuple[WorkerConfig, MemoryFile | None]:
    """The config of a process comes after the shared memory, or word that there is none."""
    try:
        file = receive_memory(channel.socket)
    except ConnectionError:
        sys.exit()
    return receive(channel), file


def receive(channel: Any) -> Any:
    message = channel.receive()
    if message is None:  # closed before we were needed
        sys.exit()
    return pickle.loads(message)
