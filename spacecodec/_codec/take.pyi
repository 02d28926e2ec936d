# Everything here is for Cython: see take.pxd.
