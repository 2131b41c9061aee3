"""Writes the files of a node's case into one archive. Every file goes through the redaction."""

import io
import itertools
import re
import tarfile
import time
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import quote

import msgspec

from gpu_probe import _report
from gpu_probe._model.config import Config
from gpu_probe._model.records import Damaged, Record
from gpu_probe._model.report import Report
from gpu_probe._platform.capture import MAX_BYTES
from gpu_probe._platform.files import read_regular_file
from gpu_probe._report import as_csv, as_html
from gpu_probe._report.bundle import case
from gpu_probe._report.bundle.redaction import Redactor
from gpu_probe._store.run_folder import Attempt

_File = tuple[str, bytes]

_CONTENTS = """This is gpu-probe's evidence about the node {node}. Open report.html first.

report.html      The findings, the serial numbers, the curves, and how to reproduce the fault
report.txt       The findings as text
report.json      The findings for a program
figures.csv      Every figure of the node, with its limit
reproduce.sh     The commands that run the failed checks again
run-1/           What was stored of the node in the first run. Further folders are retests.
  kernel.txt     The kernel's error events
  telemetry.csv  Temperature, power and clocks under load. The time is in seconds since 1970.
  *.jsonl        Every reading
  logs/          The raw output of tools such as nccl-tests and gpu-burn

Other nodes appear as peer-1, peer-2 and so on. Their serial numbers and addresses are left out.
"""


def packed(report: Report, config: Config, attempts: Sequence[Attempt], node: str, as_zip: bool) -> bytes:
    folder, buffer = f"gpu-probe-{quote(node, safe='')}", io.BytesIO()
    files = ((f"{folder}/{name}", content) for name, content in _files(report, config, attempts, node))
    (_write_zip if as_zip else _write_tar)(buffer, files)
    return buffer.getvalue()


def _write_zip(buffer: io.BytesIO, files: Iterable[_File]) -> None:
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files:
            archive.writestr(name, content)


def _write_tar(buffer: io.BytesIO, files: Iterable[_File]) -> None:
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, content in files:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), int(time.time())
            archive.addfile(member, io.BytesIO(content))


def _files(report: Report, config: Config, attempts: Sequence[Attempt], node: str) -> Iterator[_File]:
    redactor = case.redactor_for(report, attempts, node)
    unredacted = case.own_report(report, node, case.settings_for(config, node))
    own = msgspec.convert(redactor.data(msgspec.to_builtins(unredacted)), Report)
    described = case.described(report, own, attempts)
    described = described._replace(commands=redactor.text(described.commands))
    yield "README.txt", _CONTENTS.format(node=node).encode()
    yield "report.html", as_html.render_case(own, described, report, attempts).encode(errors="replace")
    for name, form in {"report.txt": _report.FULL_TEXT, "report.json": "json", "figures.csv": "csv"}.items():
        yield name, b"".join(_report.render(own, form))
    yield "reproduce.sh", f"{described.commands}\n".encode(errors="replace")
    for number, attempt in enumerate(attempts, 1):
        yield from ((f"run-{number}/{name}", content) for name, content in _of_one_run(attempt, node, redactor))


def _of_one_run(attempt: Attempt, node: str, redactor: Redactor) -> Iterator[_File]:
    by_stage = {stage: records for (stage, _), records in attempt.load(node).records.items()}
    if not by_stage:
        return
    for stage, records in by_stage.items():
        yield f"{quote(stage, safe='')}.jsonl", b"".join(_redacted(record, redactor) for record in records)
    records = list(itertools.chain(*by_stage.values()))
    lines = [*case.kernel_lines(records)] or ["gpu-probe saw no error event. The report says if it could read the log."]
    yield "kernel.txt", redactor.text("\n".join([*lines, ""])).encode(errors="replace")
    yield "telemetry.csv", b"".join(as_csv.table(case.telemetry_rows(records)))
    yield from _logs(attempt, node, redactor)


def _redacted(record: Record, redactor: Redactor) -> bytes:
    stored = (
        {"damaged": record.reason} if isinstance(record, Damaged) else msgspec.json.decode(msgspec.json.encode(record))
    )
    return msgspec.json.encode(redactor.data(stored)) + b"\n"


def _logs(attempt: Attempt, node: str, redactor: Redactor) -> Iterator[_File]:
    """A link in the run folder is not followed, because it could lead to any file of the reader's."""
    folder = attempt.log_path("", node).parent
    own = re.compile(
        rf"[a-z0-9-]+\.{re.escape(quote(node, safe=''))}(?:\.(?:gpu|run|rank|rail|round)?\d+)*\.(?:log|out)"
    )
    for path in sorted(folder.iterdir()) if folder.is_dir() and not folder.is_symlink() else ():
        if own.fullmatch(path.name) and not path.is_symlink():
            try:
                text = redactor.text(read_regular_file(path, 2 * MAX_BYTES).decode(errors="replace"))
            except OSError as error:
                text = f"gpu-probe could not read this log: {error.strerror}\n"
            yield f"logs/{path.name}", text.encode(errors="replace")
