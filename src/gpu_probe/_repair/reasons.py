"""Writes and reads the reason with which gpu-probe drains a node. It tells a later retest what it must repeat."""

import re
import textwrap
from typing import NamedTuple

from gpu_probe._model.config import LEVELS, Config
from gpu_probe._model.records import Finding
from gpu_probe._report import words

_PREFIX = "gpu-probe:"
_LONGEST = 200
_CAUSE = re.compile(rf"{_PREFIX} ([\w-]+) (?:failed|reported ([\w-]+\.[\w-]+))")
_LOAD = re.compile(rf"\[level ({'|'.join(LEVELS)}), burn (\d{{1,9}}(?:\.\d+)?) s\]")


class Cause(NamedTuple):
    check: str
    code: str | None
    """It is None for a failure."""
    level: str
    burn_seconds: float


def is_ours(reason: str) -> bool:
    return reason.startswith(_PREFIX)


def for_finding(finding: Finding, load: Config | None) -> str:
    """`load` is the run's config if the node's problems showed under load."""
    what = "failed" if finding.status == "fail" else f"reported {finding.code}"
    gpu = f" on {words.in_full(finding.gpu)}" if finding.gpu else ""
    # scontrol strips quotes, and scripts that read sinfo split at "|".
    plain = re.sub(r"[\"'|\\]", " ", words.printable(f"{_PREFIX} {finding.check} {what}{gpu}: {finding.message}"))
    suffix = f" [level {load.level}, burn {load.burn_in_seconds:.10g} s]" if load else ""
    return textwrap.shorten(plain, _LONGEST - len(suffix), placeholder=" ...") + suffix


def cause_in(reason: str) -> Cause | None:
    if not (cause := _CAUSE.match(reason)):
        return None
    level, seconds = (_LOAD.findall(reason) or [(LEVELS[0], 0)])[-1]
    return Cause(cause[1], cause[2], level, float(seconds))
