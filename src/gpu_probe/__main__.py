"""`python -m gpu_probe` is the `gpu-probe` command."""

import sys

from gpu_probe import _cli

if __name__ == "__main__":
    sys.exit(_cli.main())
