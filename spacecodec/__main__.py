"""`python -m spacecodec`."""

import sys

from spacecodec._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
