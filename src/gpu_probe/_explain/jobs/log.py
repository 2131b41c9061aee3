"""Turns the lines of one file into clues."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import pairwise
from pathlib import PurePath

from gpu_probe._explain.jobs import clues
from gpu_probe._explain.jobs.attempts import MAX_PER_KIND, History
from gpu_probe._explain.jobs.clues import Clue
from gpu_probe._explain.text import Line, excerpt
from gpu_probe._parsers import job_lines, ras, wall_clock

_LEAST_STEPS = 3
_MAX_JOINED = 64
_PROGRESS = re.compile(r"(?i)\b(?:step|iter(?:ation)?|epoch|loss|batch)s?\W{1,12}\d|\d(?:it/s|s/it)")
# nccl-tests has iterations too, the kernel has batches, and a script has steps.
_TRAINING = re.compile(r"(?i)loss\W{1,12}\d|\d(?:it/s|s/it)|\b(?:step|epoch)\W{1,12}\d{2}|\[batch=\d+/\d")
_STEP_WITH_LOSS = re.compile(r"(?i)\b(?:step|iter(?:ation)?|epoch)\W{1,12}\d.{0,200}(?<!packet )loss\W{1,12}\d")
_STEP = re.compile(r"(?i)\b(?:step|iter(?:ation)?)\W{1,12}(\d{1,12})")
# torchrun's --tee prefix has the local rank, and can look like torch's own. But no blank or log level follows it.
_RANK_PREFIX = re.compile(r"\[rank(\d{1,7})\](?:: (?! File| {3}\S)|:(?=\[?[EWIF]\d{3,4} |\[[EWIF] |\[20\d\d-)| |:$)")
_RELAYED = re.compile(r"\(RANK (\d{1,7})\)")
_RANK_IN_NAME = re.compile(r"(?<![a-z])(?<!local_)(?<!node_)rank[-_.]?(\d{1,6})(?!\d)")
_TORCHRUNS_LOG = re.compile(r"attempt_(?P<attempt>\d{1,6})/(?P<local_rank>\d{1,4})/\w+\.log")
_TEE_PREFIX = re.compile(r"\[(?:default|rank)(\d{1,4})\]:")
_RANK_IN_WORDS = re.compile(r"(?i)(?<![\w-])(?<!local )(?<!node )(?:global[ _])?rank[ =:]{1,2}(\d{1,7})\b(?! ?-)")
_NCCL_PREFIX = re.compile(r"(?<![\w.-])([\w.-]{1,253}):(\d{1,9}):\d{1,9} \[\d{1,4}\] ")
_SLURMSTEPD = re.compile(r"slurmstepd-([\w.-]{1,253}): ")
_LABELS = re.compile(r"(?: *\d{1,7}: )?(?:\[(?:default|rank)\d{1,4}\]:)?")
_SUMMARY_FIELD = re.compile(
    r"(?<!\w)(time|host|rank|exitcode) +: ([\w.:-]{1,253})(?: \((?:local_rank|pid): (\d{1,9})\))?"
)
_LOG_LEVEL = re.compile(r"\b(?:ERROR|WARNING)\b|(?<![\w\[])[EW]\d{4} ")
_FRAME = re.compile(r'  File "(?P<folder>[^"]{0,500}/)?(?P<file>[^"/]{1,100})", line (?P<line>\d{1,7})')
_NCCL_RESULT = re.compile(r"nccl\w{1,30}: ")
_IGNORED = ("Exception ignored in", "--- Logging error ---")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_OF_A_START = ("start", "under-way", "gloo-group")
_WITH_RANK_IN_WORDS = ("nan", "nan-loss")


@dataclass
class _Traceback:
    """What the previous lines of one rank or task were."""

    is_open: bool = False
    is_ignored: bool = False
    is_chained: bool = False
    is_logged: bool = False
    relayed_rank: int | None = None
    relayed_from: str | None = None
    """A checkpoint's error is raised on all ranks, and Ray's on its driver. These two say where it really was."""
    last_kind: str = ""
    call_site: str = ""
    """The innermost frame that is not torch's own."""


class JobLog(History):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        in_name = _RANK_IN_NAME.search("/".join(PurePath(name.lower()).parts[-2:]))
        self._rank = int(in_name[1]) if in_name else None
        self.of_torchrun = _TORCHRUNS_LOG.search(name)
        """The match, if this is the log of one rank and attempt in torchrun's --log-dir."""
        self.first_time: datetime | None = None
        """The time of the first step. Other early dates, such as a checkpoint's, can be much older than the job."""
        self._is_progressing = self._is_of_training = self._has_started = False
        self._nccl_processes: set[tuple[str, str]] = set()
        self._tracebacks: dict[tuple[str | None, int | None], _Traceback] = {}
        self._summaries: dict[str | None, Clue] = {}
        self._ras = ras.TextParser()
        self._ras_start: Clue | None = None
        self._previous_host: str | None = None
        self._previous_line = ""
        self._previous_clue: Clue | None = None

    @property
    def has_begun_training(self) -> bool:
        return self._has_started or (self._is_of_training and self.progress >= _LEAST_STEPS)

    @property
    def is_of_a_job(self) -> bool:
        has_clues = self.job_ids or self.lasting or any(each.clues for each in self.attempts)
        return bool(has_clues or self.has_begun_training)

    def feed(self, line: Line, is_system_log: bool) -> bool:
        """Returns whether the line told anything new."""
        messages = _messages(line.raw, self._nccl_processes)
        if len(messages) == 1:
            return self._feed(line, is_system_log)
        return sum(self._feed(line._replace(raw=message), is_system_log) for message in messages) > 0

    def _feed(self, line: Line, is_system_log: bool) -> bool:
        raw = line.raw
        previous_host, self._previous_host = self._previous_host, line.host
        previous_line, self._previous_line = self._previous_line, raw
        if not is_system_log and (self._feed_ras(line) or self._feed_summary(line)):
            return True
        prefix = _RANK_PREFIX.search(raw) if "[rank" in raw else None
        rank = int(prefix[1]) if prefix else self._rank
        message = raw[prefix.end() :] if prefix else _without_labels(line)
        state = self._tracebacks.get((line.label, rank))
        if not is_system_log and self._feed_traceback(message, (line.label, rank), previous_line):
            return True
        match = job_lines.match(raw, message if state and state.is_open else None)
        if not match or (is_system_log and match.kind not in (*clues.PROOFS, "kernel-oom-kill")):
            if (progress := _PROGRESS.search(raw)) and not is_system_log:
                self.first_time = self.first_time or wall_clock.time_in(raw[: progress.start()])
                self._is_progressing = True
                self._is_of_training = self._is_of_training or bool(_TRAINING.search(raw))
                self._has_started = self._has_started or bool(_STEP_WITH_LOSS.search(raw))
                self.advance(1, raw[: progress.start()])
            return False
        kind = match.kind
        if state and state.is_open and state.call_site and kind in clues.WAITING:
            match.fields["call_site"] = state.call_site
        if state and "exception" in match.fields:
            if state.is_ignored and kind not in clues.PROOFS:
                state.is_open = state.is_ignored = False
                return True
            if state.is_chained and state.last_kind in clues.WAITING and kind == "exception":
                kind = state.last_kind
            state.is_open, state.is_chained, state.last_kind = False, False, kind
        elif state and kind == "timeout":
            state.is_open, state.last_kind = False, kind
        # pdsh names the host on every line. A plain word before a single line is more likely a program's name.
        is_host = line.host and (line.host == previous_host or any(map(str.isdigit, line.host)))
        clue = self._clue(line, match._replace(kind=kind), rank, line.host if is_host else None)
        is_uncaught = bool(prefix and "exception" in match.fields and raw[prefix.end() : match.start].strip() == "")
        is_in_a_record = match.fields.get("exception", job_lines.CPP) != job_lines.CPP and _LOG_LEVEL.search(
            raw, 0, match.start
        )
        clue = replace(clue, is_uncaught=is_uncaught, is_logged=bool(is_in_a_record or (state and state.is_logged)))
        if "relayed_from" in match.fields and len(self._tracebacks) < MAX_PER_KIND:
            self._tracebacks[line.label, rank] = _Traceback(is_open=True, relayed_from=match.fields["relayed_from"])
        elif state and kind not in clues.FACTS and (state.relayed_from or state.relayed_rank is not None):
            address = {"address": state.relayed_from} if state.relayed_from else {}
            clue = replace(clue, source=None, host=None, rank=state.relayed_rank, fields={**clue.fields, **address})
            state.relayed_from = state.relayed_rank = None
        if (before := self._previous_clue) and rank is None and _NCCL_RESULT.match(raw, match.start):
            clue = _continuing(before, clue)
        self._previous_clue = clue
        return self.add(clue)

    def skip(self, lines: int, latest: str) -> None:
        """Notes lines that were not read, because they repeat the form of earlier ordinary lines."""
        if self._is_progressing and lines:
            self.advance(lines, latest if wall_clock.time_in(latest) else self._latest_step)

    def finish(self) -> None:
        self._add_outliers(self._ras.finish())
        for summary in list(self._summaries.values()):
            if summary.host and summary.rank is not None:
                self.add(summary)
        self.attempts[-1].progress = self.progress

    def add(self, clue: Clue) -> bool:
        self._has_started |= clue.kind in _OF_A_START
        is_new = super().add(clue)
        self._is_progressing &= not is_new or clue.kind in clues.FACTS
        return is_new

    def restart(self, from_line: float = math.inf) -> None:
        super().restart(from_line)
        self._tracebacks.clear()

    def _clue(self, line: Line, match: job_lines.Match, rank: int | None, host: str | None) -> Clue:
        fields, raw = dict(match.fields), line.raw
        # The host in srun's own line looks like a label, but did not print it.
        source = None if line.label == line.host and (not host or match.kind == "task-exit") else line.label
        pid = fields.pop("pid", None)
        if "NCCL" in raw and (nccl := _NCCL_PREFIX.search(raw)):
            host, pid = nccl[1], nccl[2]
            if len(self._nccl_processes) < MAX_PER_KIND:
                self._nccl_processes.add((nccl[1], nccl[2]))
        elif "slurmstepd-" in raw and (stepd := _SLURMSTEPD.search(raw)):
            host = stepd[1]
        if rank is None and (teed := _TEE_PREFIX.search(raw)):
            fields.setdefault("local_rank", teed[1])
        elif self.of_torchrun:
            fields.setdefault("local_rank", self.of_torchrun["local_rank"])
        if match.kind == "nan-loss" and (step := _STEP.search(raw)):
            fields["step"] = step[1]
        if rank is None and match.kind in _WITH_RANK_IN_WORDS and (named := _RANK_IN_WORDS.search(raw)):
            rank = int(named[1])
        is_fact = match.kind in clues.FACTS and match.kind != "kernel-oom-kill"
        return Clue(
            match.kind,
            self.name,
            line.number,
            "" if is_fact else excerpt(raw, match.start),
            source,
            rank=int(fields.pop("rank")) if "rank" in fields else rank,
            host=fields.pop("host", host),
            pid=int(pid) if pid else None,
            time=None if is_fact else wall_clock.time_in(raw if "witness" in fields else raw[: match.start]),
            progress=self.progress,
            fields=fields,
        )

    def _feed_traceback(self, message: str, key: tuple[str | None, int | None], previous_line: str) -> bool:
        """Returns whether the line begins a traceback, or is one of its frames."""
        state = self._tracebacks.get(key)
        # A JSON record has the whole traceback on one line.
        is_start = "Traceback (most recent call last)" in message and "last):\\n" not in message
        is_ignored, is_chained = message.startswith(_IGNORED), message.startswith(_CHAINED)
        if not (is_start or is_ignored or is_chained):
            if state and state.is_open and _PROGRESS.match(message):
                state.is_open = False
            if (
                state
                and state.is_open
                and (frame := _FRAME.match(message))
                and "/torch/" not in (frame["folder"] or "")
            ):
                state.call_site = f"{frame['file']}:{frame['line']}"
            # The source lines in a traceback can quote any error. torchrun's summary indents whole tracebacks.
            return bool(state and state.is_open and message.startswith(('  File "', "    ")))
        if state or len(self._tracebacks) < MAX_PER_KIND:
            state = self._tracebacks.setdefault(key, _Traceback())
            state.is_open, state.call_site = is_start and not message.startswith("  "), ""
            if is_start and not state.is_chained:
                state.is_logged = bool(_LOG_LEVEL.search(previous_line, 0, 120))
            if relayed := _RELAYED.search(message):
                state.relayed_rank = int(relayed[1])
            state.is_ignored |= is_ignored
            state.is_chained |= is_chained
        return True

    def _feed_summary(self, line: Line) -> bool:
        """Reads torchrun's summary. Several nodes can print theirs at once, each under its own label."""
        if " : " not in line.raw or not (match := _SUMMARY_FIELD.search(line.raw, 0, 500)):
            return False
        name, value, number = match.groups()
        summary = self._summaries.get(line.label) or Clue("summary", self.name, line.number, source=line.label)
        if name == "time":
            summary = replace(summary, time=wall_clock.time_in(value))
        elif name == "host":
            summary = replace(summary, host=value, line=line.number, progress=self.progress)
        elif name == "rank" and number and value.isdecimal() and len(value) < 8:
            summary = replace(summary, rank=int(value), fields={"local_rank": number})
        elif name == "exitcode" and summary.rank is not None and re.fullmatch(r"-?\d{1,4}", value):
            text = f"torchrun: rank {summary.rank} on {summary.host} ended with exit code {value}"
            fields = {**summary.fields, "code": value}
            del self._summaries[line.label]
            self.add(replace(summary, text=text, pid=int(number) if number else None, fields=fields))
            return True
        else:
            return False
        if line.label in self._summaries or len(self._summaries) < MAX_PER_KIND:
            self._summaries[line.label] = summary
        return True

    def _feed_ras(self, line: Line) -> bool:
        before = self._ras.keyword
        if not before and not line.text.rstrip().endswith(("MISMATCH", "INCOMPLETE", "DEAD")):
            return False
        self._add_outliers(self._ras.feed(line.text))
        if self._ras.keyword and (not before or line.text.rstrip().endswith(self._ras.keyword)):
            self._ras_start = Clue("ras", self.name, line.number)
        return bool(self._ras.keyword)

    def _add_outliers(self, outliers: list[ras.Outlier]) -> None:
        for outlier in outliers:
            self.add(clue_of_ras(outlier, self.name, self._ras_start.line if self._ras_start else 0))


def clue_of_ras(outlier: ras.Outlier, file: str, line: int) -> Clue:
    process = f"process {outlier.pid} on {outlier.address}" if outlier.pid else f"rank {outlier.rank}"
    state = "does not answer" if outlier.launched is None else f"is behind, at operation {outlier.launched}"
    fields = {"address": outlier.address, "count": outlier.launched, "group_rank": outlier.rank}
    known = {name: str(value) for name, value in fields.items() if value is not None}
    return Clue(f"ras-{outlier.state}", file, line, f"RAS: {process} {state}", pid=outlier.pid, fields=known)


def _continuing(before: Clue, clue: Clue) -> Clue:
    """torch puts NCCL's result on the second line of an error, and its prefix only on the first."""
    if (before.line + 1, before.source) != (clue.line, clue.source):
        return clue
    in_group = {name: value for name, value in before.fields.items() if name == "group_rank"}
    return replace(clue, rank=before.rank, fields={**clue.fields, **in_group})


def _messages(raw: str, processes: Container[tuple[str, str]]) -> list[str]:
    """Splits a line on which one process began to write before another had finished."""
    if raw.count("[rank") + raw.count("NCCL ") < 2:
        return [raw]
    prefixes = sorted((*_RANK_PREFIX.finditer(raw), *_NCCL_PREFIX.finditer(raw)), key=re.Match.start)[:_MAX_JOINED]
    starts = [0]
    for earlier, prefix in pairwise(prefixes):
        start = prefix.start()
        if prefix.re is _NCCL_PREFIX:  # The last word of the unfinished message sticks to the name of the host.
            name, pid = prefix.groups()
            start += next((at for at in range(len(name)) if (name[at:], pid) in processes), 0)
        if raw[earlier.end() : start].strip() and not job_lines.is_quoted(raw[starts[-1] : start]):
            starts.append(start)
    return [raw[start:end] for start, end in pairwise((*starts, len(raw)))]


def _without_labels(line: Line) -> str:
    raw = line.raw.removeprefix(f"{line.host}: ") if line.host else line.raw
    return raw[labels.end() :] if (labels := _LABELS.match(raw)) else raw
