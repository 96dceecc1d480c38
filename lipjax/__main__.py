"""`python -m lipjax` is the `lipjax` command."""

import sys

from lipjax.cli import main

if __name__ == "__main__":
    sys.exit(main())
