from typing import final

@final
class Signals: ...
