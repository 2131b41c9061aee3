"""Judge saved output of nccl-tests, gpu-burn, nvidia-smi or the kernel. Needs no GPU and no torch."""

import argparse
import os
import sys
from pathlib import Path

from gpu_probe._cli import options, output
from gpu_probe._model.config import Config
from gpu_probe._model.errors import UsageError
from gpu_probe._model.records import Finding
from gpu_probe._model.report import Explanation, exit_code, verdict_of
from gpu_probe._report import as_json, as_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="saved output; - is standard input")
    options.add_limits(parser)


def run(arguments: argparse.Namespace) -> int:
    config = options.config(arguments)
    findings = tuple(finding for name in dict.fromkeys(arguments.files) for finding in _explain_file(name, config))
    files = tuple(map(_readable, arguments.files))
    explanation = Explanation(verdict=verdict_of(findings), strict=config.strict, files=files, findings=findings)
    if arguments.format == "json":
        output.show([as_json.pretty(explanation)])
    else:
        output.show([as_text.render_explanation(explanation).encode(errors="replace")])
    return exit_code(explanation.verdict, config.strict)


def _explain_file(name: str, config: Config) -> list[Finding]:
    from gpu_probe._explain import explain, text  # Its parsers would slow the start of every other command.

    if name == "-":
        if not sys.stdin:
            raise UsageError("cannot read stdin, which is closed")
        return explain(sys.stdin.buffer, _readable(name), config)
    try:
        with Path(name).open("rb") as file:
            if os.fstat(file.fileno()).st_size > text.MAX_BYTES:
                raise UsageError(f"cannot read {name} ({text.TOO_LARGE}): extract the relevant part")
            return explain(file, _readable(name), config)
    except OSError as error:
        hint = ": name the files in it, or for a run folder use `gpu-probe report`" if Path(name).is_dir() else ""
        raise UsageError(f"cannot read {name} ({error.strerror}){hint}") from None


def _readable(name: str) -> str:
    return "stdin" if name == "-" else name.encode(errors="replace").decode()
