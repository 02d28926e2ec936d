# Everything here is for Cython: see trees.pxd.

# Everything here is for Cython: see take.pxd.
