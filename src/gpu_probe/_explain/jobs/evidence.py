"""All that is known about one attempt of one job."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from gpu_probe._explain.jobs import clues, dumps
from gpu_probe._explain.jobs.attempts import MAX_PER_KIND, WENT_ON, Attempt
from gpu_probe._explain.jobs.clues import Clue, of_kind
from gpu_probe._explain.jobs.places import Places
from gpu_probe._parsers.flight_recorder import Dump

_UNCORRECTABLE = clues.PROOFS - {"node-lost"}
_CAN_BE_SURVIVED = clues.OWN_ERRORS | clues.NOT_JOINED | clues.NETWORK | {"port-error", "peer-lost", "collective-error"}


class Evidence:
    def __init__(
        self,
        attempts: Mapping[str, Attempt],
        other_clues: Iterable[Clue] = (),
        named_dumps: Mapping[int, tuple[str, Dump]] | None = None,
        nodes: Sequence[str] = (),
    ) -> None:
        """`attempts` has one attempt for each file."""
        self._attempts = attempts
        self.dumps = {rank: dump for rank, (_, dump) in (named_dumps or {}).items()}
        self.dump_names = {rank: name for rank, (name, _) in (named_dumps or {}).items()}
        # An attempt that lists its own addresses may have run on other nodes than the ones before it.
        listed = {name for name, attempt in attempts.items() if attempt.counts["address"]}
        other_clues = [clue for clue in other_clues if clue.kind != "address" or clue.file not in listed]
        everything = [*(clue for attempt in attempts.values() for clue in attempt.clues.values()), *other_clues]
        self.places = Places(everything, nodes, dumps.world_size(self.dumps))
        failures = of_kind(everything, *clues.EXITS, "summary", "timeout", "launcher-failed")
        self._has_failed = bool(failures)
        self._first_failures = {clue.file: clue for clue in clues.first_of_each_file(failures)}
        uncaught = (clue for clue in everything if clue.is_uncaught)
        self._first_uncaught = {clue.file: clue for clue in clues.first_of_each_file(uncaught)}
        self._timeouts = {clue.rank: clue for clue in of_kind(everything, "timeout") if clue.rank is not None}
        self._ras_queries: dict[str, list[int]] = defaultdict(list)
        for query in of_kind(everything, "ras-query"):
            self._ras_queries[query.file].append(query.line)
        self._has_steps = any(attempt.progress for attempt in attempts.values())
        self._ended_well = {name: attempt.went_on_at for name, attempt in attempts.items() if attempt.went_on_at}
        counts = (attempt.counts[kind] for attempt in attempts.values() for kind in clues.WAITING)
        self.has_all_waiting_ranks = all(count < MAX_PER_KIND for count in counts)
        self.survived = [clue for clue in everything if self._was_survived(clue)]
        """The errors after which the job went on."""
        self.clues = [clue for clue in everything if not self._was_survived(clue)]

    def _was_survived(self, clue: Clue) -> bool:
        if not (attempt := self._attempts.get(clue.file)) or clue.is_uncaught:
            return False
        if clue.kind in ("ras-behind", "ras-silent"):  # Only the last two queries show the present state.
            return any(clue.line < line for line in self._ras_queries[clue.file][:-1])
        has_ended_well = bool(self._ended_well) and not self._has_failed
        if clue.kind == "nan-loss":
            return attempt.progress - attempt.latest_nan >= (1 if has_ended_well else WENT_ON)
        if clue.kind == "cancelled":  # A step that ran beside the training is cancelled at the job's end.
            return has_ended_well and clue.fields.get("scope") == "STEP"
        if "in_a_sentence" in clue.fields:
            # No process outlives an uncorrectable error, so the sentence is about another job if this one goes on.
            return not self._has_failed and attempt.progress - clue.progress >= WENT_ON
        if clue.kind in _UNCORRECTABLE and clue.rank is None and not clue.host:
            # This torch puts the rank before its errors, so the line is a note about another job.
            crash = self._first_uncaught.get(clue.file)
            return bool(crash and crash.progress - clue.progress >= WENT_ON)
        if clue.kind not in _CAN_BE_SURVIVED:
            return False
        if not self._has_failed:
            # Without a failed process, an error ended the job only if it is the last thing that happened.
            is_before_the_end = has_ended_well and self._ended_well.get(clue.file, math.inf) > clue.line
            if clue.kind in ("not-started", "module-missing") and clue.file in self._ended_well:
                is_before_the_end = False  # A script prints its last line also if its program never ran.
            return clue.is_logged or attempt.progress > clue.progress or is_before_the_end
        if clue.kind == "exception" and clue.rank in self._timeouts and clue.is_before(self._timeouts[clue.rank]):
            return True
        failure = self._first_failures.get(clue.file)
        return (failure.progress if failure else attempt.progress) - clue.progress >= WENT_ON

    def may_have_gone_on_after(self, clue: Clue) -> bool:
        """If the steps are logged to another file, nothing shows whether they came before the clue or after it."""
        if not (attempt := self._attempts.get(clue.file)):
            return False
        return attempt.progress > clue.progress if attempt.progress else self._has_steps

    def waiter(self, clue: Clue) -> int | None:
        """Returns a clue's rank. Old versions of torch print only the rank in the group, which is mostly the same."""
        rank = self.places.rank_of(clue)
        return clue.number("group_rank") if rank is None else rank

    @cached_property
    def waiting(self) -> list[Clue]:
        """The lines of ranks that waited for another rank, or lost it."""
        told = (
            clue for clue in of_kind(self.clues, "told-to-dump") if clue.fields["number"] != clue.fields["completed"]
        )
        return [*of_kind(self.clues, *clues.WAITING, *clues.NETWORK, *clues.NOT_JOINED), *told]

    @cached_property
    def waiting_ranks(self) -> frozenset[int]:
        return frozenset(rank for clue in self.waiting if (rank := self.waiter(clue)) is not None)
