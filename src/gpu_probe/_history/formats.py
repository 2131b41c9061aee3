"""A history as text, or as metrics."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime

from gpu_probe._history.trends import Change, Decline, History, Offender
from gpu_probe._report import words
from gpu_probe._rules.speeds import rounded

_MOST_LINES = 20
_TITLES = {"new": "New", "still": "Still there", "recovered": "Recovered", "removed": "Replaced by another GPU"}


def as_text(history: History) -> list[bytes]:
    head = f"{words.count(history.runs, 'run')} from {history.first[:10]} to {history.last[:10]}."
    lines = ["REHEARSALS, no NVIDIA GPU was tested. " * history.rehearsal + f"{head} The last: {history.last_verdict}."]
    sections = {
        title: list(_changes([change for change in history.changes if change.state == state]))
        for state, title in _TITLES.items()
    }
    sections["Repeat offenders"] = [
        f"{_offender(each)}: failed {each.failed_runs} of "
        f"{words.count(each.runs, 'run')} ({', '.join(each.checks)}), last on {each.last_failed[:10]}"
        for each in history.repeat_offenders
    ]
    sections["Slowing against their own past"] = [
        f"{_who(each)}, {each.check}: {each.speed} from {rounded(each.before)} to {rounded(each.now)} {each.unit} "
        f"({each.now / each.before - 1:.1%}) over {each.runs} runs"
        for each in history.declines
    ]
    if not any(sections.values()):
        lines += ["", "Nothing is new, has recovered, has failed twice or is slowing."]
    sections |= {"Last tested, the longest ago first": list(_last_tested(history)), "Left out": history.left_out}
    for title, entries in (section for section in sections.items() if section[1]):
        more = [f"... and {len(entries) - _MOST_LINES:,} more: `--format json` lists all."] * (
            len(entries) > _MOST_LINES
        )
        lines += ["", f"{title}:", *(f"  {entry}" for entry in (*entries[:_MOST_LINES], *more))]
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
    return exposed(
        [
            Metric("node_last_tested_timestamp_seconds", "0 for never.", ["node", "level"], tested),
            Metric("failed_runs", "Of a node or GPU that has failed more than once.", ["node", "uuid"], failed),
            Metric(
                "decline_ratio", "A slowing speed, against its own past.", ["node", "uuid", "check", "speed"], slowing
            ),
        ]
    )


def _offender(each: Offender) -> str:
    if each.suspects:
        return f"suspects {words.folded(each.nodes)}"
    return (f"{each.uuid} in " if each.uuid else "") + " and then ".join(each.nodes)


def _who(each: Change | Decline) -> str:
    return each.node + (f" GPU {each.gpu}" if each.gpu else "") + (f" ({each.uuid})" if each.uuid else "")


def _changes(changes: Sequence[Change]) -> Iterator[str]:
    alike = defaultdict(list)
    for change in sorted(changes, key=lambda change: change.status):
        alike[change.status, change.check, change.message, change.suspects and change.node].append(change)
    for (status, check, message, suspects), group in alike.items():
        who = _who(group[0]) if len(group) == 1 else words.folded(change.node for change in group)
        who = f"suspects {who}" if suspects else who
        first, last = min(each.first_seen for each in group)[:10], max(each.last_seen for each in group)[:10]
        yield f"{status.upper()} {check} on {who}, {first if first == last else f'{first} to {last}'}: {message}"


def _last_tested(history: History) -> Iterator[str]:
    """A passive look counts only for a node that has had no other."""
    by_day = defaultdict(list)
    for node, levels in history.last_tested.items():
        under_load = max((when for level, when in levels.items() if level != "passive"), default="")
        by_day[under_load[:10], "" if under_load else levels.get("passive", "")[:10]].append(node)
    for (day, passively), nodes in sorted(by_day.items()):
        yield f"{day or (f'{passively}, with no load' if passively else 'never')}: {words.folded(nodes)}"
