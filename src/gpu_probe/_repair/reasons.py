"""Writes and reads the reason with which gpu-probe drains a node. It tells a later retest what it must repeat."""

import hashlib
import json
import re
import textwrap
from typing import NamedTuple

from msgspec.structs import asdict

from gpu_probe._judge.retests import what_runs
from gpu_probe._model.config import LEVELS, LIMITS_OF_CHECKS, Config
from gpu_probe._model.records import INVENTORY, Finding
from gpu_probe._report import words
from gpu_probe._rules import node_groups

_PREFIX = "gpu-probe:"
_LONGEST = 200
_CAUSE = re.compile(rf"{_PREFIX} ([\w-]+) (?:failed|reported ([\w-]+\.[\w-]+))")
_LOAD = re.compile(rf"\[level ({'|'.join(LEVELS)}), burn (\d{{1,9}}(?:\.\d+)?) s\]")
_SETTINGS = re.compile(r"\[settings ([0-9a-f]{6})\]")


class Cause(NamedTuple):
    check: str
    code: str | None
    """It is None for a failure."""
    level: str
    burn_seconds: float
    settings: str | None


def is_ours(reason: str) -> bool:
    return reason.startswith(_PREFIX)


def names_code(reason: str, code: str) -> bool:
    return bool((cause := cause_in(reason)) and cause.code == code)


def settings_of(check: str, config: Config, node: str) -> str | None:
    """Returns a digest of the site's own settings for the check on that node, or None if it has none."""
    config = node_groups.config_of(config, node)
    values = {name: getattr(config.limits, name) for name in LIMITS_OF_CHECKS.get(check, ())}
    values |= asdict(config.spec) if check == "spec" else {}
    values |= {"gpus_per_node": config.gpus_per_node} if check == INVENTORY else what_runs(config).get(check, {})
    given = {name: value for name, value in values.items() if value not in (None, ())}
    return hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:6] if given else None


def for_finding(finding: Finding, config: Config, under_load: bool) -> str:
    what = "failed" if finding.status == "fail" else f"reported {finding.code}"
    gpu = f" on {words.in_full(finding.gpu)}" if finding.gpu else ""
    # scontrol strips quotes, and scripts that read sinfo split at "|".
    plain = re.sub(r"[\"'|\\]", " ", words.printable(f"{_PREFIX} {finding.check} {what}{gpu}: {finding.message}"))
    suffix = f" [level {config.level}, burn {config.burn_in_seconds:.10g} s]" * under_load
    if (finding.status == "fail" or finding.check in config.checks) and (
        settings := settings_of(finding.check, config, finding.node or "")
    ):
        suffix += f" [settings {settings}]"
    return textwrap.shorten(plain, _LONGEST - len(suffix), placeholder=" ...") + suffix


def cause_in(reason: str) -> Cause | None:
    if not (cause := _CAUSE.match(reason)):
        return None
    level, seconds = (_LOAD.findall(reason) or [(LEVELS[0], 0)])[-1]
    return Cause(cause[1], cause[2], level, float(seconds), (_SETTINGS.findall(reason) or [None])[-1])
