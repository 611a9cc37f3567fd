"""`python -m pypace`."""

import sys

from pypace.cli import main

if __name__ == "__main__":
    sys.exit(main())
