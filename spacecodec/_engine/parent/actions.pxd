from spacecodec._codec.node cimport Tree
from spacecodec._engine.protocol.batches cimport Batches
from spacecodec._engine.protocol.ids cimport EnvIds
from spacecodec._wire.stream cimport Writer


cdef int write_actions(Tree tree, object actions, EnvIds ids, Batches batches, Writer packed) except -1
