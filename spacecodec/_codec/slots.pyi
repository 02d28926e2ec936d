# Everything here is for Cython: see slots.pxd.
