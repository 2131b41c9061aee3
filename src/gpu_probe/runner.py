"""`python -m gpu_probe.runner --test` runs this node's checks, with nccl-tests and gpu-burn both required.

It takes the options of `gpu-probe node`, and exits 0 or 1 only. Without `--test` it is `gpu-probe`.
"""

import sys

from gpu_probe import _checks, _cli


def _main(argv: list[str]) -> int:
    if "--test" not in argv:
        return _cli.main(argv, owns_process=True)
    options = [argument for argument in argv if argument != "--test"]
    try:
        return int(_cli.main(["node", "--require", ",".join(_checks.UPSTREAM_TOOLS), *options], owns_process=True) != 0)
    except SystemExit as stop:  # argparse exits on a usage error or --help.
        return int(stop.code != 0)


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
