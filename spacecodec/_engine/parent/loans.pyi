from typing import final

@final
class Loan: ...

@final
class Loans: ...
