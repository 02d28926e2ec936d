from typing import Any

from typing_extensions import disjoint_base

from spacecodec._engine import Driver

@disjoint_base
class ParallelDriver(Driver):
    def __init__(self, env: Any) -> None: ...

def check_env(env: Any) -> None: ...
