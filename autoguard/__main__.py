"""Makes `python -m autoguard` the same as `autoguard`."""

import sys

from autoguard.cli import main

if __name__ == "__main__":
    sys.exit(main())
