"""Parses the timestamp and host that dmesg, journalctl, syslog, /dev/kmsg and pdsh put before a kernel message."""

import re
from typing import NamedTuple

KMSG = re.compile(r"(?<!\S)\d{1,4},\d{1,20},(\d{1,20}),[-+c](?:,[^;]{0,80})?;")
SYSLOG = re.compile(r"(?:^|\s)(?:(\w[\w.-]{0,252}) )?(?:kern\.\w+ )?kernel(?:: | - - - )")
DMESG = re.compile(
    r"\[ *\d{1,9}\.\d{6}\]"  # UCX uses the same format, but with the ten digits of a Unix time.
    r"|\[\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}\]|\[\w{3} ?\d+ \d\d:\d\d\]|T\d\d:\d\d:\d\d,\d{6}[+-]"
)
_UPTIME = re.compile(r"\[ {0,9}(\d{1,9}\.\d{6})\]")
_DAY_AND_TIME = re.compile(r"(\d\d?)[ T](\d\d):(\d\d):(\d\d)")
_AFTER_A_STAMP = re.compile(r"(?:\d\d:?\d\d)?(?:\[ *[TC]\d+\])? *")
_LABEL = re.compile(r" {0,6}(?:(\d{1,7})|([\w.-]{1,200})): ")
# The kernel's subsystems label their messages as pdsh labels a host's lines.
_SUBSYSTEM = re.compile(
    r"mce|watchdog|CPU\d+|rcu|nfs|sysrq|blk_update_request|print_req_error|mlx5_\w+|knvlink\w+|nvGpuOps\w+"
)


class Stamp(NamedTuple):
    host: str | None
    end: int
    """The offset at which the message begins. It is 0 if the line has no kernel timestamp or prefix."""
    uptime: float | None
    clock: float | None
    """The seconds since the start of the month, if the line has a time of day."""


def read(line: str, source: str | None) -> Stamp:
    """Parses the line's prefix. `source` is the caller's guess at the host that printed the line."""
    record = KMSG.search(line, 0, 120) if ";" in line else None
    syslog = SYSLOG.search(line, 0, 330) if "kernel" in line else None
    end = max(record.end() if record else 0, syslog.end() if syslog else 0)
    if dmesg := DMESG.search(line, end, end + 80):
        end = rest.end() if (rest := _AFTER_A_STAMP.match(line, dmesg.end())) else dmesg.end()

    since_boot, time = _UPTIME.search(line, 0, end), _DAY_AND_TIME.search(line, 0, end or 40)
    uptime = int(record[1]) / 1e6 if record else float(since_boot[1]) if since_boot else None
    clock = ((int(time[1]) * 24 + int(time[2])) * 60 + int(time[3])) * 60 + int(time[4]) if time else None
    return Stamp((syslog[1] if syslog else None) or _host(line, end, source), end, uptime, clock)


def _host(line: str, end: int, source: str | None) -> str | None:
    if not source or not (_SUBSYSTEM.fullmatch(source) or (end and f"{source}:" in line[end : end + 100])):
        return source
    label = _LABEL.match(line)
    if not label or _SUBSYSTEM.fullmatch(label[2] or ""):
        return None
    return label[2] or f"task {int(label[1])}"
