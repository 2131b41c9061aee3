"""The command line. Each command has one module, with `add_arguments` and `run`."""

import argparse
import gc
import importlib
import sys
import traceback
from collections.abc import Callable, Sequence

from gpu_probe import __version__
from gpu_probe._cli import progress, streams
from gpu_probe._engine import storage_guard
from gpu_probe._model.errors import SetupError, UsageError
from gpu_probe._report.words import printable

_STAGES = ("run", "plan", "node", "fabric", "train")
_COMMANDS = (
    *_STAGES,
    "report",
    "bundle",
    "explain",
    "history",
    "drain",
    "retest",
    "prune",
    "drill",
    "checks",
    "template",
    "batch",
)
_EXIT_CODES = "exit codes: 0 pass or warn, 1 fail, 2 wrong command line, config or path, 3 incomplete"


def main(argv: Sequence[str] | None = None, owns_process: bool = False) -> int:
    """Runs a command. Unless `argv` comes from a caller that goes on afterwards, the command may fork and exit."""
    parser = argparse.ArgumentParser(
        prog="gpu-probe",
        description="Test whether a GPU cluster is ready for training.",
        epilog=_EXIT_CODES,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gpu-probe {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    # Importing the other commands would take a tenth of the time of an instant run.
    first_word = (sys.argv[1:] if argv is None else argv)[:1]
    for name in [name for name in _COMMANDS if name in first_word] or _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(command=module.run, needs_storage=name in (*_STAGES, "batch"))

    def parse_and_run() -> int:
        arguments = parser.parse_args(argv)
        if arguments.needs_storage and (owns_process or argv is None):
            from gpu_probe._cli import stage

            gc.freeze()  # Collecting the imported modules would delay the end of an instant run.
            storage_guard.continue_in_a_child(stage.tell_of_stall)
        return int(arguments.command(arguments))

    return guarded(parse_and_run)


def guarded(command: Callable[[], int]) -> int:
    """Runs a command and handles its exceptions. Python would exit with 1, which here means a hardware fault."""
    with streams.made_safe() as results:
        code = _exit_code_of(command)
        sys.stdout.flush()
        if results.has_no_reader:
            return _print_error("stdout is closed, so not all results were printed", code)
        if results.error:
            return _print_error(f"cannot write the results to stdout: {results.error.strerror}", code or 3)
        return code


def _exit_code_of(command: Callable[[], int]) -> int:
    try:
        with progress.shown():
            return command()
    except UsageError as error:
        return _print_error(str(error), 2)
    except SetupError as setup_error:
        return _print_error(f"{setup_error}. {setup_error.action}", 3)
    except OSError as error:
        return _print_error(f"cannot continue: {error}", 3)
    except KeyboardInterrupt:
        return _print_error("interrupted", 3)
    except Exception:
        traceback.print_exc()
        return _print_error("stopped by a bug in gpu-probe. This is not a hardware fault", 3)


def _print_error(message: str, code: int) -> int:
    print(f"gpu-probe: {printable(message)}", file=sys.stderr)
    return code
