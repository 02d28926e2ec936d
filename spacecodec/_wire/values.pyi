# Everything here is for Cython: see values.pxd.
