"""Has the GPUs vote on what a site's command prints. The output may not be repeatable, so blame needs a majority."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.quantities import Tally
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._rules.votes import is_most, majority

TRIES = 2
MAX_BYTES = 16 << 20
_ONLY_RESULTS = (
    "Make the command deterministic, and have it print only its results to standard output: "
    "no times, host names or GPU numbers. The run folder has each output in a file that ends in .out."
)

_AGREES = Code("command.agrees", "The site's command printed the same on this GPU as on the others, twice.")
_REPEATS = Code("command.repeats", "No other GPU could vote with this one. The site's command printed the same twice.")
_OUTVOTED = Code(
    "command.outvoted",
    "The site's command prints something else on this GPU than on most others.",
    RETEST,
    not_cleared_with=(_REPEATS,),
)
_NODE_DIFFERS = Code(
    "command.node-differs",
    "Most GPUs of the node print the same, and most other GPUs print something else.",
    "Compare the node's software, data and environment with the other nodes'.",
    not_cleared_with=(_REPEATS,),
)
_NO_MAJORITY = Code(
    "command.no-majority",
    "The site's command prints different things, and no output has a majority.",
    f"{_ONLY_RESULTS} If it is deterministic, one of these GPUs is faulty: test them together with more GPUs.",
    not_cleared_with=(_REPEATS,),
)
_OTHER_LINES = Code(
    "command.other-lines",
    "One of a GPU's two runs printed more or fewer lines, as a download or a first compilation does.",
    _ONLY_RESULTS,
)
_NO_VOTE = Code(
    "command.no-vote",
    "The site's command printed nothing to vote on, or too much, or did not run twice.",
    _ONLY_RESULTS,
)


class Output(msgspec.Struct, frozen=True):
    """What one run of the command wrote to standard output."""

    digest: str
    size_bytes: Tally
    lines: Tally
    last_line: str
    """It is empty only if there is nothing but white space."""


class Ballot(NamedTuple):
    gpu: Gpu | None
    kind: object
    """GPUs of one kind should print the same."""
    outputs: Sequence[Output | None]
    action: str

    @property
    def choice(self) -> object:
        """A GPU whose two runs differ agrees with no other."""
        digests = {output.digest for output in self.outputs if output}
        return digests.pop() if len(digests) == 1 else object()


_Voters = Sequence[tuple[str, Ballot]]


def judge(nodes: Mapping[str, Sequence[Ballot]]) -> Iterator[Finding]:
    by_kind = defaultdict(list)
    for node, ballot in ((node, ballot) for node, ballots in nodes.items() for ballot in ballots):
        if why := _why_void(ballot.outputs):
            yield _NO_VOTE("error", f"The command {why}.", node=node, gpu=ballot.gpu)
        else:
            by_kind[ballot.kind].append((node, ballot))
    for voters in by_kind.values():
        yield from _count(voters)


def _why_void(outputs: Sequence[Output | None]) -> str:
    if len(printed := [output for output in outputs if output]) < TRIES:
        return "has no record of two runs"
    if any(output.size_bytes > MAX_BYTES for output in printed):
        return f"printed more than {MAX_BYTES >> 20} MiB"
    return "" if any(output.last_line for output in printed) else "printed nothing to standard output"


def _count(voters: _Voters) -> Iterator[Finding]:
    nodes, choices = [node for node, _ in voters], [ballot.choice for _, ballot in voters]
    is_unanimous = len(set(choices)) == 1 and isinstance(choices[0], str)
    if not (winner := choices[0] if is_unanimous else majority(choices)):
        different = len({output.digest for _, ballot in voters for output in ballot.outputs if output})
        message = f"{TRIES * len(voters):,} runs of the command gave {different:,} different outputs, with no majority."
        yield _NO_MAJORITY("error", message, suspects=tuple(dict.fromkeys(nodes)))
        return
    votes, right = choices.count(winner), voters[choices.index(winner)][1].outputs[0]
    assert right
    on_node, alike_on_node = Counter(nodes), Counter(zip(nodes, choices, strict=True))
    for (node, ballot), choice in zip(voters, choices, strict=True):
        if choice != winner:
            finding = _outvoted(
                ballot, right, votes, is_of_the_node=is_most(alike_on_node[node, choice], on_node[node])
            )
        elif votes > 1:
            finding = _AGREES("pass", f"{votes:,} GPUs print the same, ending with: {right.last_line}")
        else:
            finding = _REPEATS(
                "pass", f"No other GPU voted. This one printed the same twice, ending with: {right.last_line}"
            )
        yield replace(finding, node=node, gpu=ballot.gpu)


def _outvoted(ballot: Ballot, right: Output, votes: int, is_of_the_node: bool) -> Finding:
    wrong = [output for output in ballot.outputs if output and output.digest != right.digest]
    last_line = wrong[0].last_line
    ending = f' It ends with "{last_line}", and theirs with "{right.last_line}".' * (last_line != right.last_line)
    if is_of_the_node:  # Faulty GPUs do not give identical errors.
        return _NODE_DIFFERS(
            "error", f"The output on most of this node's GPUs differs from that of {votes:,} others.{ending}"
        )
    if len(wrong) < TRIES and wrong[0].lines != right.lines:
        return _OTHER_LINES("error", f"One run printed {wrong[0].lines:,} lines, and the other {right.lines:,}.")
    runs = "in both runs, so the fault lasts" if len(wrong) == TRIES else "in one of two runs, so it is a passing fault"
    message = f"Its output differs from that of {votes:,} other GPUs {runs}.{ending}"
    return with_limit(_OUTVOTED("fail", message, ballot.action or None), len(wrong), "wrong runs", 0, "the majority")
