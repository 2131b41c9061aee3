"""Takes training steps, and has the ranks vote on each before its gradient is used."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpu_probe._checks.training.llm.readings import VOTE_EVERY, WARM_UP, Dissent, Subject
from gpu_probe._checks.training.llm.voting import Checksums, Difference, Electorate, Tries
from gpu_probe._checks.training.llm.workloads.checksums import Operator, fingerprint
from gpu_probe._checks.training.llm.workloads.layout import Layout
from gpu_probe._checks.training.llm.workloads.sharded import Pass, Results, ShardedModel
from gpu_probe._checks.training.llm.workloads.tokens import Tokens
from gpu_probe._checks.workloads.group import Group
from gpu_probe._platform import progress_marker

_TRIES = 3  # With two, a lone GPU could not tell a passing fault from a lasting one.
_TIMED_NODE_STEPS = 5
_ABSENT = -(2**62)


class Step(NamedTuple):
    loss: float
    seconds: float
    is_checked: bool
    fingerprint: str
    dissent: Dissent | None
    is_finite: bool
    """False if the loss of any voter is NaN or infinite, and no vote has shown why."""
    is_due: Sequence[bool]
    """Each of the caller's flags is set if it was set on any rank."""


class NodeSteps(NamedTuple):
    seconds: float
    fingerprint: str


def within_the_node(group: Group, layout: Layout, seed: int) -> NodeSteps:
    """Times the same step with each node on its own. No gradient is used, so one rank's fault reaches no other."""
    model = ShardedModel(layout.shape, seed, group.device, layout.node, None)
    tokens, ends, results = Tokens(layout.shape, seed, group.device), [], []
    for number in range(1, WARM_UP + _TIMED_NODE_STEPS + 1):
        activity = f"step {number} within the node"
        results.append(
            model.compute(tokens.batch(number, 0), activity, is_checked=True, is_muted=True).checksums.values
        )
        model.update(activity, is_checked=True).read()
        ends.append(time.perf_counter())
    model.release()
    seconds = statistics.median(ends[at] - ends[at - 1] for at in range(WARM_UP, len(ends)))
    return NodeSteps(round(seconds, 6), fingerprint(results))


class Trainer:
    def __init__(self, group: Group, layout: Layout, seed: int) -> None:
        progress_marker.working("the set-up of its model")
        self._group, self._has_replicas = group, layout.across is not None
        self.model = ShardedModel(layout.shape, seed, group.device, layout.node, layout.across)
        self.electorate = Electorate(layout.conditions, layout.node.size())
        self._tokens, self.steps_taken = Tokens(layout.shape, seed, group.device), 0

    def step(self, is_due: Callable[[], Sequence[bool]], is_last: bool = False) -> Step:
        """Takes one step. `is_due` gives flags that all ranks must agree on, such as the end of the run."""
        began, rank, electorate = time.perf_counter(), self._group.rank, self.electorate
        is_common = is_last or self.steps_taken % VOTE_EVERY == 0
        self.steps_taken += 1
        activity, team = f"step {self.steps_taken}", electorate.team(rank, is_common)
        tokens = self._tokens.batch(self.steps_taken, electorate.stream(rank, is_common))
        is_checked = team is not None and (is_common or rank not in electorate.lone)
        checks_average = is_common and electorate.is_uniform and self._group.size > 1

        def compute(is_checked: bool = True) -> Pass:
            return self.model.compute(tokens, activity, is_checked, is_common, checks_average, team is None)

        # If another team disagrees, all ranks exchange their checksums, so only a job of one rank may have none.
        tries = [compute(is_checked or self._group.size > 1)]
        if is_common and electorate.lone:
            tries.append(compute())
        first, is_voter = tries[0], team is not None
        checksums, wrong = first.checksums.values, (*first.wrongly_gathered.values, *first.wrongly_averaged.values)
        objects = any(wrong) or tries[-1][1:] != first[1:]
        flags = is_voter and objects, is_voter and not math.isfinite(first.loss), *is_due()
        agrees, (objection, not_finite, *due) = self._poll(team, electorate.team_count, checksums, flags, activity)

        if objection or not agrees:
            tries += (compute() for _ in range(_TRIES - len(tries)))
            dissent, not_finite = self._settle(tries, is_common), False  # The step's gradient is dropped.
        else:
            dissent = self._update(activity)
        seconds = time.perf_counter() - began
        return Step(first.loss, seconds, is_checked, fingerprint(checksums), dissent, not not_finite, due)

    def _poll(
        self, team: int | None, teams: int, checksums: Checksums, flags: Sequence[bool], activity: str
    ) -> tuple[bool, list[bool]]:
        """Returns whether the highest and the lowest fingerprint of every team are equal, and all ranks' flags."""
        extremes, digest = [_ABSENT] * (2 * teams), int(fingerprint(checksums), 16)
        if team is not None:
            extremes[2 * team : 2 * team + 2] = digest, -digest
        answer = self._group.highest([*extremes, *flags], f"the vote on {activity}")
        highest, negated_lowest = answer[0 : 2 * teams : 2], answer[1 : 2 * teams : 2]
        agrees = all(high in (_ABSENT, -negated) for high, negated in zip(highest, negated_lowest, strict=True))
        return agrees, list(map(bool, answer[2 * teams :]))

    def _settle(self, tries: Sequence[Pass], is_common: bool) -> Dissent | None:
        """Looks for the cause first: wrong weights spoil all ranks' results, and a wrong result spoils the average."""
        by_subject: dict[Subject, list[Results]] = {
            "shard": [own.wrongly_gathered for own in tries],
            "compute": [own.checksums for own in tries],
            "average": [own.wrongly_averaged for own in tries],
        }
        for subject, results in by_subject.items():
            if operators := results[0].operators:
                right = None if subject == "compute" else (0,) * len(operators)
                if found := self.electorate.compare(self._gathered([own.values for own in results]), is_common, right):
                    return self._own_dissent(found, subject, operators, len(tries))
        return None

    def _update(self, activity: str) -> Dissent | None:
        """Steps the optimizer, and compares the replicas before the next all-gather can spread a wrong weight."""
        ledger, electorate = self.model.update(activity, self._has_replicas), self.electorate
        shard, checksums = electorate.shard(self._group.rank), ledger.read()
        if not checksums or self._poll(shard, electorate.shards, checksums, (), f"the weights of {activity}")[0]:
            return None
        found = electorate.compare_replicas(self._gathered([checksums]))
        return self._own_dissent(found, "replica", ledger.operators, 1)

    def _gathered(self, tries: Sequence[Checksums]) -> Tries:
        by_try = [self._group.gather_numbers(own, "a difference") for own in tries]
        return [list(map(tuple, rows)) for rows in zip(*by_try, strict=True)]

    def _own_dissent(
        self, found: Mapping[int, Difference], subject: Subject, operators: Sequence[Operator], tries: int
    ) -> Dissent | None:
        if not (difference := found.get(self._group.rank)):
            return None
        fields = difference._asdict()
        name, place = operators[fields.pop("position")]
        return Dissent(step=self.steps_taken, subject=subject, operator=name, place=place, tries=tries, **fields)
