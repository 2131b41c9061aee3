"""The command line: one file a command, each with `add_arguments` and `run`."""

import argparse
import sys
import traceback
from collections.abc import Callable, Sequence

from gpu_probe import __version__
from gpu_probe._cli import (
    batch,
    checks,
    drain,
    drill,
    explain,
    fabric,
    history,
    node,
    plan,
    progress,
    prune,
    report,
    run,
    streams,
    template,
    train,
)
from gpu_probe._model.errors import SetupError, UsageError
from gpu_probe._report.words import printable

_COMMANDS = (run, plan, node, fabric, train, report, explain, history, drain, prune, drill, checks, template, batch)
_EXIT_CODES = "exit codes: 0 pass or warn, 1 fail, 2 wrong command line, config or path, 3 incomplete"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gpu-probe", description="Is this cluster fit to train on?", epilog=_EXIT_CODES, allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=f"gpu-probe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(command=module.run)

    def parse_and_run() -> int:
        arguments = parser.parse_args(argv)
        return int(arguments.command(arguments))

    return guarded(parse_and_run)


def guarded(command: Callable[[], int]) -> int:
    """Runs a command. Python's own exit code for an exception is 1, which here would blame the hardware."""
    with streams.made_safe() as results:
        code = _exit_code_of(command)
        sys.stdout.flush()
        if results.has_no_reader:
            return _complain("stdout is closed, so not all results were printed", code)
        if results.error:
            return _complain(f"cannot write the results to stdout: {results.error.strerror}", code or 3)
        return code


def _exit_code_of(command: Callable[[], int]) -> int:
    try:
        with progress.shown():
            return command()
    except UsageError as error:
        return _complain(str(error), 2)
    except SetupError as setup_error:
        return _complain(f"{setup_error}. {setup_error.action}", 3)
    except OSError as error:
        return _complain(f"cannot go on: {error}", 3)
    except KeyboardInterrupt:
        return _complain("interrupted", 3)
    except Exception:
        traceback.print_exc()
        return _complain("stopped by a bug of its own, which says nothing about the hardware", 3)


def _complain(message: str, code: int) -> int:
    print(f"gpu-probe: {printable(message)}", file=sys.stderr)
    return code
