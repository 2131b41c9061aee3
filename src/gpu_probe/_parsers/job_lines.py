"""Recognizes the lines of a job's log that say how it ended, or where its ranks ran."""

import re
from pathlib import Path
from typing import NamedTuple

import msgspec

from gpu_probe._parsers import completion_errors, error_text, nccl_log
from gpu_probe._parsers.kernel_signatures import any_of

CPP = "an exception in C++"
"""The field `exception` of an uncaught exception in C++, whose class is on another line."""

_PLACEHOLDERS = {
    "@ended": r"\*\*\* (?P<scope>JOB|STEP) (?P<job>\d{1,12})\S* ON (?P<witness>[\w.-]{1,253}) CANCELLED AT \S+",
    "@host": r"(?P<host>[\w.-]{1,253})",
    "@pid": r"(?P<pid>\d{1,9})",
    "@rank": r"(?P<rank>\d{1,7})",
}


class _Signature(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    words: tuple[str, ...]
    """Keywords, one of which is in every matching line. They save running the pattern on most lines."""
    pattern: str
    """Its named groups become the fields of the match."""


class Match(NamedTuple):
    kind: str
    """A kind from job_signatures.toml, a cause from error_signatures.toml, or one of the kinds in `_error_kind`."""
    start: int
    fields: dict[str, str]


def _load() -> list[tuple[_Signature, re.Pattern[str]]]:
    text = Path(__file__).with_name("job_signatures.toml").read_bytes()
    return [
        (signature, re.compile(re.sub(r"@\w+", lambda name: _PLACEHOLDERS[name[0]], signature.pattern)))
        for signature in msgspec.toml.decode(text, type=dict[str, list[_Signature]])["line"]
    ]


_SIGNATURES = _load()
_KEYWORD = re.compile(any_of({word for signature, _ in _SIGNATURES for word in signature.words}))
_ERROR_WORD = re.compile(r"rror|xception|Interrupt|what\(\)|NCCL WARN|failure|omplet|No module|open file|gloo|c10d")
# Only a prefix may come before the class. A sentence that mentions an exception is not one.
_EXCEPTION = re.compile(
    r"(?:^|\]:? ?|\d: |\d%?\|? |\bERROR:? (?:[a-z_][\w.]{0,60}: )?)[ \t]{0,8}"
    r"(?P<exception>(?:\w{1,60}\.){0,9}(?:[A-Z_]\w{0,60}(?:Error|Exception|Interrupt)|Exception))"
    r"(?::(?! ?[\d.]{3,}\b(?! \w))|$)"
)
_CUSTOM_EXCEPTION = re.compile(r"(?P<exception>(?:\w{1,60}\.){0,9}[A-Z][a-z]\w{0,60})(?:: |$)")
_UNCAUGHT_IN_CPP = re.compile(r"what\(\): |terminated with exception: ")
_OTHER_ERROR = re.compile(
    r"NCCL WARN |\bnccl\w{1,20}(?:Error|Usage|Argument): |CUDA error: |Cuda failure|: error: execve|: can't open file"
    r"|: No module named |: error while loading shared|The client socket has timed out after"
    r"|(?<=async exception: )NCCL error"
)
_UNCORRECTABLE = re.compile(r"uncorrectable (?:ECC error encountered|NVLink error detected)")
# A setting, a comment or a prompt can hold the same words.
_REPORTED = re.compile(r"(?i)cuda|nccl|error")
_QUOTED = re.compile(r"""(?:^|[\s\[(=:,])["'][^"']*$|(?:^|[\s=])#(?!\d)""")
_SENTENCE = re.compile(r"(?:\w+ ){3}.*\w+Error: ")
_OWN_QUOTE = re.compile(r"""(?:Cuda failure (?:\S+ )?|Error\()["']""")
_LOW_LEVEL = re.compile(r"\b(?:INFO|DEBUG|WARNING)\b|Warning\b|(?:^|[\s\[:])[WI]\d{3,4} ")
_OF_A_LAUNCHER = re.compile(
    r"ChildFailedError|ProcessRaisedException|CheckpointException ranks|CalledProcessError: .{0,200}(?:torch|python)"
)
_BETWEEN_RANKS = re.compile(
    r"Dist(?:Backend|Network|Store)Error|Rendezvous\w+Error|gloo/|NCCL [Ee]rror|\bnccl\w+Error|TCPStore|c10d"
    r"|NCCL communicator was aborted|RuntimeError: (?:Connection reset by peer|Broken pipe|Socket Timeout)"
)
# These are bugs, also if their text names a file or a class of torch.distributed.
_MISUSE = re.compile(r"(?:Attribute|Type|Value|Key|Index|Name|Assertion|NotImplemented)Error\b|.*INTERNAL ASSERT")
_PEER_LOST = re.compile(
    r"by (?:remote )?peer|Broken pipe|Failed to recv|ncclRemoteError|remote process exited|is not connected"
)
_OF_THE_WATCHDOG = "watchdog thread terminated with exception"
_RANK_IN_GROUP = re.compile(r"Rank (\d{1,7})\] ")
_PEER = re.compile(r"(?:by peer|error) \[([0-9a-f.:]{2,60})\]:\d")
_SIGNALLED_WORKER = re.compile(r"DataLoader worker .{0,30} killed by signal: Terminated")


def match(line: str, exception: str | None = None) -> Match | None:
    """`exception` is the line's message, if it follows the frames of a traceback and so can have any class name."""
    if exception is None and not _KEYWORD.search(line) and not _ERROR_WORD.search(line):
        return None
    if found := _UNCORRECTABLE.search(line):
        lead = line[max(0, found.start() - 300) : found.start()]
        is_reported = _REPORTED.search(lead) and not is_quoted(lead)
        is_in_a_record = "Traceback (most recent" in line[: found.start()]
        fields = {"in_a_sentence": "yes"} if _SENTENCE.match(lead) else {}
        return Match(error_text.cause_of(found[0]), found.start(), fields) if is_reported or is_in_a_record else None
    if (error := completion_errors.parse(line)) and "Test NCCL" not in line:
        fields = {name: value for name, value in error._asdict().items() if value}
        return Match(error.cause or "peer-closed", max(0, line.find("NET/")), fields)
    if port := nccl_log.port_error(line):
        return Match("port-error", line.find("NCCL WARN"), {"port": port.port} if port.port else {})
    error_match = _error(line, exception)
    for signature, pattern in _SIGNATURES:
        if any(word in line for word in signature.words) and (found := pattern.search(line)):
            if error_match and signature.kind in ("nan-loss", "ended-well", "world"):
                break
            fields = {name: value for name, value in found.groupdict().items() if value}
            if signature.kind == "container":
                fields["cause"] = error_text.cause_of(line)
            return Match(signature.kind, found.start(), fields)
    return error_match


def is_quoted(lead: str) -> bool:
    """Returns whether the text that follows is inside a quotation or a comment."""
    return bool(_QUOTED.search(_OWN_QUOTE.sub("", lead[-300:])))


def _error(line: str, exception: str | None) -> Match | None:
    if exception and (found := _CUSTOM_EXCEPTION.match(exception)):
        start, fields = line.rfind(exception), found.groupdict()
    elif found := _EXCEPTION.search(line):
        start, fields = found.start("exception"), found.groupdict()
    elif found := _UNCAUGHT_IN_CPP.search(line):
        start, fields = found.end(), {"exception": CPP}
    elif found := _OTHER_ERROR.search(line):
        start, fields = found.start(), {}
    else:
        return None
    if not exception and _LOW_LEVEL.search(line, 0, start):
        return None
    text = line[start:]
    if peer := _PEER.search(text):
        fields["peer"] = peer[1]
    if in_group := _RANK_IN_GROUP.search(line, max(0, start - 120), start):
        fields["group_rank"] = in_group[1]
    kind = _error_kind(text, fields.get("exception"))
    if kind == "exception" and _OF_THE_WATCHDOG in line:  # That thread runs none of the program's code.
        kind = "collective-error"
    return Match(kind, start, fields) if kind else None


def _error_kind(text: str, exception: str | None) -> str | None:
    if _OF_A_LAUNCHER.search(text) or _SIGNALLED_WORKER.search(text):
        return "launcher-failed"
    if exception == "KeyboardInterrupt":
        return "signalled"
    is_between_ranks = _BETWEEN_RANKS.search(text) and not _MISUSE.match(text)
    if (cause := error_text.cause_of(text, in_a_saved_log=True)) != "unknown":
        return cause
    if is_between_ranks or (exception == CPP and _PEER_LOST.search(text)):
        return "peer-lost" if _PEER_LOST.search(text) else "collective-error"
    return "exception" if exception else None
