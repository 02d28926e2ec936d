from typing import final

@final
class Writer: ...

# Everything here is for Cython: see values.pxd.
