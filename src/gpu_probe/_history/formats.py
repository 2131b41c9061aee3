"""Formats a history as text or as Prometheus metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from gpu_probe._history.trends import Change, Decline, History, Offender
from gpu_probe._report import words
from gpu_probe._rules.speeds import rounded

_MAX_LINES = 20
_TITLES = {"new": "New", "still": "Still present", "recovered": "Recovered", "removed": "Replaced by another GPU"}


def as_text(history: History) -> list[bytes]:
    head = f"{words.count(history.runs, 'run')} from {history.first[:10]} to {history.last[:10]}."
    lines = ["REHEARSALS, no NVIDIA GPU was tested. " * history.rehearsal + f"{head} The last: {history.last_verdict}."]
    repairs = [f"{repair.node}, since {repair.since[:10]}: {repair.reason}" for repair in history.awaiting_repair]
    sections = {"Awaiting repair": repairs} | {
        title: list(_changes([change for change in history.changes if change.state == state]))
        for state, title in _TITLES.items()
    }
    sections["Repeat offenders"] = [
        f"{_offender(entry)}: failed {entry.failed_runs} of "
        f"{words.count(entry.runs, 'run')} ({', '.join(entry.checks)}), last on {entry.last_failed[:10]}"
        for entry in history.repeat_offenders
    ]
    sections["Slower than in earlier runs"] = [
        f"{_format_location(entry)}, {entry.check}: {entry.speed} "
        f"from {rounded(entry.before)} to {rounded(entry.now)} {entry.unit} "
        f"({entry.now / entry.before - 1:.1%}) over {entry.runs} runs"
        for entry in history.declines
    ]
    if not any(sections.values()):
        lines += ["", "No new problems, recoveries, repeated failures or slowdowns."]
    sections |= {"Last tested, oldest first": list(_last_tested(history)), "Left out": history.left_out}
    for title, entries in (section for section in sections.items() if section[1]):
        more = [f"... and {len(entries) - _MAX_LINES:,} more: `--format json` lists all."] * (len(entries) > _MAX_LINES)
        lines += ["", f"{title}:", *(f"  {entry}" for entry in (*entries[:_MAX_LINES], *more))]
    return [f"{words.printable(line)}\n".encode() for line in lines]


def as_prometheus(history: History) -> list[bytes]:
    from gpu_probe._report.as_prometheus import Metric, exposed

    tested = {
        (node, level): datetime.fromisoformat(when).timestamp() if when else 0
        for node, levels in history.last_tested.items()
        for level, when in (levels or {"none": ""}).items()
    }
    failed = {(o.nodes[-1], o.uuid or ""): o.failed_runs for o in history.repeat_offenders if not o.suspects}
    slowing = {(d.node, d.uuid or "", d.check, d.speed): d.now / d.before for d in reversed(history.declines)}
    waiting = {(r.node,): datetime.fromisoformat(r.since).timestamp() for r in history.awaiting_repair}
    return exposed(
        [
            Metric("awaiting_repair_since_timestamp_seconds", "Since when it is out of service.", ["node"], waiting),
            Metric("node_last_tested_timestamp_seconds", "When it was tested, or 0.", ["node", "level"], tested),
            Metric("failed_runs", "Failed runs of a node or GPU that failed more than once.", ["node", "uuid"], failed),
            Metric(
                "decline_ratio",
                "A declining speed, divided by its earlier value.",
                ["node", "uuid", "check", "speed"],
                slowing,
            ),
        ]
    )


def _offender(offender: Offender) -> str:
    if offender.suspects:
        return f"suspects {words.folded(offender.nodes)}"
    return (f"{offender.uuid} in " if offender.uuid else "") + " and then ".join(offender.nodes)


def _format_location(entry: Change | Decline) -> str:
    return entry.node + (f" GPU {entry.gpu}" if entry.gpu else "") + (f" ({entry.uuid})" if entry.uuid else "")


def _changes(changes: Sequence[Change]) -> Iterator[str]:
    groups = defaultdict(list)
    for change in sorted(changes, key=lambda change: change.status):
        groups[change.status, change.check, change.message, change.suspects and change.node].append(change)
    for (status, check, message, suspects), group in groups.items():
        location = _format_location(group[0]) if len(group) == 1 else words.folded(change.node for change in group)
        location = f"suspects {location}" if suspects else location
        first, last = min(c.first_seen for c in group)[:10], max(c.last_seen for c in group)[:10]
        yield f"{status.upper()} {check} on {location}, {first if first == last else f'{first} to {last}'}: {message}"


def _last_tested(history: History) -> Iterator[str]:
    """Yields the nodes by the day of their last test. A passive run counts only for a node never tested under load."""
    by_day = defaultdict(list)
    for node, levels in history.last_tested.items():
        under_load = max((when for level, when in levels.items() if level != "passive"), default="")
        by_day[under_load[:10], "" if under_load else levels.get("passive", "")[:10]].append(node)
    for (day, passively), nodes in sorted(by_day.items()):
        yield f"{day or (f'{passively}, with no load' if passively else 'never')}: {words.folded(nodes)}"
