# What compiled front ends use of the engine.

from spacecodec._engine.parent.actions cimport refuse_one_action
from spacecodec._engine.parent.engine cimport Guard
from spacecodec._engine.parent.rows cimport Rows
from spacecodec._engine.protocol.batches cimport (
    AFTER_END, ENDS_EPISODE, IS_FIRST, IS_TRANSITION, RESTARTED, STARTS_EPISODE, STEPPED, UNOBSERVED, EnvIds,
)
from spacecodec._engine.worker.server cimport Driver
