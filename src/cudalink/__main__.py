"""``python -m cudalink`` runs the command line."""

import sys

from cudalink.cli import main

if __name__ == "__main__":
    sys.exit(main())
