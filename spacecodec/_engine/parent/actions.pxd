from spacecodec._codec.node cimport LeafNode, Tree
from spacecodec._engine.protocol.batches cimport Batches, EnvIds
from spacecodec._wire.values cimport Writer


cdef int write_actions(Tree tree, object actions, EnvIds ids, Batches batches, Writer packed) except -1
cdef int refuse_one_action(LeafNode leaf, object batch, Py_ssize_t count) except -1
