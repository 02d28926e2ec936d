from typing import Any

from typing_extensions import disjoint_base

from spacecodec.vector._driver import GymnasiumDriver

@disjoint_base
class ParallelDriver(GymnasiumDriver):
    def __init__(self, env: Any) -> None: ...
