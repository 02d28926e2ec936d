# Everything here is for Cython: see api.pxd.
