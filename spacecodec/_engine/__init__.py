"""The engine under every vector environment: it runs requests in any subset of environments.

A front end passes `open_engine` its Options, a Driver for the workers, and a collector that shapes Rows into results.
It imports from here and from `__init__.pxd`, and from nothing inside.
"""

from spacecodec._engine.launch import NumWorkers, Options, count, count_workers, factory_advice, open_engine
from spacecodec._engine.parent.attributes import sets_attribute
from spacecodec._engine.parent.engine import Engine, Guard
from spacecodec._engine.parent.merge import common_dtype, merge
from spacecodec._engine.parent.rows import Rows
from spacecodec._engine.protocol.batches import EnvIds, RowKind, check_ids
from spacecodec._engine.protocol.handshake import Setup
from spacecodec._engine.worker.server import Driver, Misfit, keep_before_autoreset

__all__ = ["Driver", "Engine", "EnvIds", "Guard", "Misfit", "NumWorkers", "Options", "RowKind", "Rows", "Setup"]
__all__ += ["check_ids", "common_dtype", "count", "count_workers", "factory_advice", "merge", "open_engine"]
__all__ += ["keep_before_autoreset", "sets_attribute"]
