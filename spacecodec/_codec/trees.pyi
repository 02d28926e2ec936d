# Everything here is for Cython: see trees.pxd.
