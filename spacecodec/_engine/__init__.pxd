# What compiled front ends use of the engine.

from spacecodec._engine.parent.engine cimport Guard
from spacecodec._engine.parent.rows cimport Rows
from spacecodec._engine.protocol.batches cimport EnvIds, RowKind
from spacecodec._engine.worker.server cimport Driver
