from spacecodec._codec.layout cimport Layout
from spacecodec._codec.selection cimport Selection
from spacecodec._os.memory cimport Region
from spacecodec._wire.stream cimport Writer


cdef int write_slot(Layout layout, Region region, object value, Py_ssize_t slot, Writer aside) except -1
cdef int write_slots(Layout layout, Region region, object batch, Selection selection) except -1
cdef object read_slot(Layout layout, Region region, Py_ssize_t slot, bint copy)
cdef object read_slots(Layout layout, Region region, Selection selection, bint copy)
