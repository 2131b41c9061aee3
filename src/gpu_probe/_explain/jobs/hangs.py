"""Finds the ranks that others waited for. The ranks that report a timeout are mostly the victims."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_probe._explain.jobs import clues, dumps
from gpu_probe._explain.jobs.causes import CODES, Cause, hosts_of, in_order, name_hosts, quotes
from gpu_probe._explain.jobs.clues import Clue, of_kind
from gpu_probe._explain.jobs.evidence import Evidence
from gpu_probe._model.part_names import name_ranks
from gpu_probe._model.report import Confidence, Quote
from gpu_probe._parsers.flight_recorder import Operation

_EQUAL_SIZES = ("ALLREDUCE", "BROADCAST", "_ALLGATHER_BASE", "_REDUCE_SCATTER_BASE")
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")


class _Lead(NamedTuple):
    ranks: Collection[int]
    reason: str
    confidence: Confidence = "likely"
    evidence: tuple[Quote, ...] = ()
    hosts: tuple[str, ...] = ()


def mismatch(job: Evidence) -> Cause | None:
    if found := dumps.mismatch(job.dumps):
        first = min(found.calls.values(), key=len)[0]
        quote = Quote(job.dump_names[first], f"the ranks differ in {_name(found.operation, with_name=False)}")
        return _mismatch(job, found.calls, (quote,))
    for timeouts in _timeouts_by_collective(job).values():
        calls = defaultdict(list)
        for rank, clue in timeouts.items():
            name, size = clue.fields["operation"], clue.fields.get("size")
            calls[f"{name} of {size} elements" if name in _EQUAL_SIZES and size else name].append(rank)
        if len(calls) > 1:
            return _mismatch(job, calls, quotes(timeouts[ranks[0]] for ranks in sorted(calls.values(), key=len)))
    return None


def _mismatch(job: Evidence, calls: Mapping[str, Sequence[int]], evidence: tuple[Quote, ...]) -> Cause:
    ranks = dumps.odd_ones(calls)
    fewest_first = sorted(calls.items(), key=lambda call: len(call[1]))[:3]
    detail = "; ".join(f"{name_ranks(its_ranks)} called {call}" for call, its_ranks in fewest_first)
    return Cause(
        CODES["collective-mismatch"],
        "program",
        "likely",
        f"{_upper(detail)}.",
        evidence,
        ranks,
        hosts_of(ranks, job.places),
    )


def _timeouts_by_collective(job: Evidence) -> dict[tuple[str, int], dict[int, Clue]]:
    """Groups each rank's first timeout by process group and sequence number, where both are known."""
    groups = {job.waiter(clue): clue.fields["group"] for clue in reversed(of_kind(job.clues, "group-state"))}
    firsts = {rank: clue for clue in reversed(of_kind(job.clues, "timeout")) if (rank := job.waiter(clue)) is not None}
    for rank, clue in _timeouts_in_the_default_group(job):
        firsts[rank], groups[rank] = clue, dumps.DEFAULT_GROUP
    # Ranks that have their global number in the group are all in the default group, or in one that starts like it.
    is_one_group = all(clue.number("group_rank") == rank for rank, clue in firsts.items())
    collectives: dict[tuple[str, int], dict[int, Clue]] = defaultdict(dict)
    for rank, clue in sorted(firsts.items()):
        number, group = clue.number("number"), "" if is_one_group and not groups else groups.get(rank)
        if number is not None and group is not None and clue.fields["operation"] not in _POINT_TO_POINT:
            collectives[group, number][rank] = clue
    return collectives if is_one_group else {}


def _timeouts_in_the_default_group(job: Evidence) -> Iterator[tuple[int, Clue]]:
    """A rank can time out in several groups. The line after each timeout names its group."""
    latest: dict[tuple[str, int], Clue] = {}
    for clue in of_kind(job.clues, "timeout", "group-state"):
        if clue.rank is None:
            continue
        if clue.kind == "timeout":
            latest[clue.file, clue.rank] = clue
        elif (timeout := latest.pop((clue.file, clue.rank), None)) and clue.fields["group"] == dumps.DEFAULT_GROUP:
            yield clue.rank, timeout


def hang(job: Evidence) -> Cause | None:
    """Returns None if nothing shows that the job waited, or lost a peer."""
    symptoms = of_kind(job.clues, "timeout", "watchdog-stuck", "peer-lost", "collective-error", "ras-silent")
    laggards = dumps.laggards(job.dumps, job.places.world_size, job.waiting_ranks) if job.dumps else None
    if not (symptoms or (laggards and laggards.example) or stands_still(job)):
        return None
    first = clues.earliest(symptoms) if symptoms else None
    if first and first.kind == "collective-error" and not of_kind(symptoms, "timeout", "peer-lost"):
        return None
    has_timed_out = of_kind(symptoms, "timeout") and not (first and first.kind == "peer-lost" and not job.dumps)
    kind = "peer-lost" if of_kind(symptoms, "peer-lost") and not has_timed_out else "hang"
    unknown = _Lead((), "The logs do not show which rank is the cause.", "possible")
    lead = next((lead for lead in _leads(job, laggards, kind) if lead.ranks or lead.hosts), unknown)
    if lead is unknown and 1 < job.places.world_size == len(
        job.waiting_ranks | (laggards.waiting if laggards else set())
    ):
        lead = _Lead((), "All ranks were waiting, so the cause can be the network, a GPU or a deadlock.", "possible")
    nodes = in_order((*hosts_of(lead.ranks, job.places), *lead.hosts))
    return Cause(
        CODES[kind],
        "unknown",
        lead.confidence,
        lead.reason,
        (*lead.evidence, *quotes([first] if first else []))[:3],
        tuple(sorted(lead.ranks)),
        nodes,
        suspects=nodes,
        start=first,
    )


def _leads(job: Evidence, laggards: dumps.Laggards | None, kind: str) -> Iterator[_Lead]:
    """Yields the leads, the most direct first."""
    if laggards and laggards.example:
        yield _from_dumps(job, laggards, laggards.example)
    barriers = [clue for clue in job.clues if "absent" in clue.fields]
    absent = {int(rank) for clue in barriers[:1] for rank in clue.fields["absent"].replace(",", " ").split()}
    yield _Lead(absent, f"{_upper(name_ranks(absent))} did not reach a monitored barrier.", "likely", quotes(barriers))
    for ras_kind, reason in (("ras-silent", "does not answer"), ("ras-behind", "is behind")):
        found = of_kind(job.clues, ras_kind)
        ranks, hosts = _ranks(job, found), in_order(map(job.places.host_of, found))
        yield _Lead(ranks, f"NCCL's RAS shows a process that {reason}.", "likely", quotes(found), hosts)
    stuck = of_kind(job.clues, "watchdog-stuck")
    if ranks := _few(job, _ranks(job, stuck) - job.waiting_ranks):
        yield _Lead(ranks, f"The watchdog of {name_ranks(ranks)} was stuck in a call to CUDA.", "likely", quotes(stuck))
    numbers = [number for _, number in _timeouts_by_collective(job)]
    idle = [clue for clue in of_kind(job.clues, "told-to-dump") if int(clue.fields["number"]) < max(numbers, default=0)]
    if ranks := _few(job, _ranks(job, idle) - job.waiting_ranks):
        yield _Lead(ranks, f"{_upper(name_ranks(ranks))} never enqueued the collective.", "likely", quotes(idle))
    yield from _silent(job, laggards)
    yield _waiting_elsewhere(job)
    if kind == "peer-lost":
        yield _common_peer(job)


def _from_dumps(job: Evidence, laggards: dumps.Laggards, example: tuple[int, Operation]) -> _Lead:
    without_dump = _few(job, set(laggards.without_dump))
    sentences = [f"The dumps show that {name_ranks(laggards.ranks)} held up the others."] * bool(laggards.ranks)
    sentences += [f"{_upper(name_ranks(without_dump))} left no dump, and others waited there."] * bool(without_dump)
    rank, operation = example
    quote = Quote(job.dump_names[rank], f"rank {rank} waits in {_name(operation)}")
    confidence: Confidence = "possible" if without_dump else "likely"
    return _Lead({*laggards.ranks, *without_dump}, " ".join(sentences), confidence, (quote,))


def silent_ranks(job: Evidence) -> set[int]:
    if not (job.waiting_ranks and job.has_all_waiting_ranks):
        return set()
    return _few(job, set(range(job.places.world_size)) - job.waiting_ranks)


def _silent(job: Evidence, laggards: dumps.Laggards | None) -> Iterator[_Lead]:
    ranks = silent_ranks(job) - (laggards.waiting if laggards else set())
    # A dump shows that a rank was alive, and no dump shows a rank that is behind.
    ranks = ranks - job.dumps.keys() or ranks
    reason = f"Only {name_ranks(ranks)} reported no timeout or lost peer."
    yield _Lead(ranks, reason, "likely" if len(ranks) == 1 else "possible")


def _waiting_elsewhere(job: Evidence) -> _Lead:
    """Compares the tracebacks, if every rank has one. With over two places, the ranks may differ by design."""
    traced = [clue for clue in reversed(job.waiting) if "call_site" in clue.fields]
    firsts = {rank: clue for clue in traced if (rank := job.places.rank_of(clue)) is not None}
    sites = defaultdict(list)
    for rank, clue in sorted(firsts.items()):
        sites[clue.fields["call_site"]].append(rank)
    if len(sites) != 2 or len(firsts) != job.places.world_size or not of_kind(traced, "timeout"):
        return _Lead((), "")
    (site, odd), (usual_site, others) = sorted(sites.items(), key=lambda pair: len(pair[1]))
    reason = f"{_upper(name_ranks(odd))} waited at {site}, and all other ranks at {usual_site}."
    return _Lead(_few(job, set(odd)) if len(odd) < len(others) else (), reason, "possible", quotes([firsts[odd[0]]]))


def _common_peer(job: Evidence) -> _Lead:
    """A rank that has lost its peer ends too. So the first peer that was lost counts, unless it lost one itself."""
    lost = [clue for clue in of_kind(job.clues, "peer-lost", "peer-closed") if "peer" in clue.fields]
    reporters = set(map(job.places.host_of, lost))
    peers = {clue.fields["peer"]: job.places.at_address(clue.fields["peer"]) for clue in lost}
    hosts = in_order(host for host in peers.values() if host not in reporters)
    if len(hosts) != 1:
        return _Lead((), "")
    named = (clue for clue in lost if peers[clue.fields["peer"]] in hosts)
    return _Lead((), f"The connections were closed by {name_hosts(hosts)}.", "possible", quotes(named)[:1], hosts)


def stands_still(job: Evidence) -> bool:
    """Ranks differ in a running job too. It hangs only if two queries of RAS show the same count."""
    seen = Counter((clue.pid, *clue.fields.values()) for clue in of_kind(job.clues, "ras-behind"))
    return any(count > 1 for count in seen.values())


def _ranks(job: Evidence, found: Iterable[Clue]) -> set[int]:
    return {rank for clue in found if (rank := job.waiter(clue)) is not None}


def _few(job: Evidence, ranks: set[int]) -> set[int]:
    """If many ranks are silent, their logs are more likely missing. One whole node can still be the cause."""
    world, hosts = job.places.world_size, set(map(job.places.of_rank, ranks))
    is_one_node = len(hosts) == 1 and None not in hosts
    return ranks if len(ranks) <= (world / 2 if is_one_node else max(world / 4, min(2, world / 2))) else set()


def _name(operation: Operation, with_name: bool = True) -> str:
    description = f" ({operation.description})" if operation.description not in ("", "undefined") else ""
    call = operation.name if operation.is_p2p else f"{operation.name if with_name else 'collective'} {operation.number}"
    return f"{call} of process group {operation.group}{description}"


def _upper(text: str) -> str:
    return text[:1].upper() + text[1:]
