"""`python -m shmring` is the `shmring` command."""

import sys

from shmring._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
