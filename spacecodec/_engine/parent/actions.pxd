from spacecodec._codec.node cimport Tree
from spacecodec._engine.protocol.batches cimport Batches
from spacecodec._engine.protocol.ids cimport EnvIds


cdef int write_actions(Tree tree, object actions, EnvIds ids, Batches batches) except -1
