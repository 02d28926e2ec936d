"""All that Python code asks of the operating system. posix.py and win32.py each answer in full.

What is per step is C, behind platform.h.
"""

import sys

if sys.platform == "win32":
    from spacecodec._os.win32 import *  # noqa: F403
else:
    from spacecodec._os.posix import *  # noqa: F403
