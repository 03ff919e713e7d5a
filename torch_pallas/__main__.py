"""`python -m torch_pallas`, which is the `torch-pallas` command."""

import sys

from torch_pallas.cli import main

if __name__ == "__main__":
    sys.exit(main())
