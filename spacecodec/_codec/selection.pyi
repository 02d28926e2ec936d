from typing import final

# Everything here is for Cython: see shapes.pxd.

class IndexTypeError(IndexError, TypeError): ...

@final
class Selection: ...
