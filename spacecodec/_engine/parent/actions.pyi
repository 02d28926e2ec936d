# Everything here is for Cython: see _actions.pxd.
