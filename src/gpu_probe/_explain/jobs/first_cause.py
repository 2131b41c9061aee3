"""Separates the first cause of a job's end from the cascade and the teardown that follow it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from gpu_probe._explain.jobs import clues, exits, hangs, network
from gpu_probe._explain.jobs.causes import CODES, Cause, hosts_of, in_order, name_hosts, quotes
from gpu_probe._explain.jobs.clues import of_kind
from gpu_probe._explain.jobs.evidence import Evidence
from gpu_probe._explain.jobs.exits import Exit
from gpu_probe._explain.jobs.own_errors import nan_loss, of_ranks, own_error
from gpu_probe._explain.jobs.places import lost_nodes
from gpu_probe._explain.jobs.scheduler import by_the_scheduler
from gpu_probe._explain.jobs.silent_exits import of_exits, silent_exit


def causes(job: Evidence) -> list[Cause]:
    """Returns the first cause, followed by any later proof of a faulty machine. It is empty if the job did not fail."""
    all_exits = exits.before_the_teardown(job)
    own = _of_a_rank(job, all_exits)
    proofs = list(_proofs(job, all_exits))
    start = own.start if own and own.code not in map(CODES.get, clues.CUDA_ERRORS) else None
    if own and start and proofs and all(proof.start and start.is_before(proof.start) for proof in proofs):
        # When a rank dies, the GPUs that were reading its memory report NVLink errors.
        return [own, *(replace(p, ranks=()) for p in proofs if p.code is not CODES["nvlink-uncorrectable"])]
    if own and proofs and _are_from_another_run(proofs, own, job, all_exits):
        return [own, *(replace(proof, ranks=(), nodes=(), suspects=()) for proof in proofs)]
    if proofs:
        return proofs
    rdma = network.completion_error(job)
    # Slurm and torchrun report a killed rank late, so only an error of the rank's own can come after the network's.
    if rdma and rdma.start and own and own.start and own.start.kind in clues.OWN_ERRORS:
        own = None if rdma.start.is_before(own.start) and own.blame != "program" else own
    if own and own.code is CODES["collective-mismatch"]:
        own = hangs.mismatch(job) or own
    # People query RAS when a job hangs, and then cancel the job.
    scheduler = None if hangs.stands_still(job) else by_the_scheduler(job)
    cause = own or scheduler or rdma or _while_waiting(job) or _last_resort(job, all_exits)
    return [cause] if cause else []


def _of_a_rank(job: Evidence, all_exits: Sequence[Exit]) -> Cause | None:
    error = own_error(job, all_exits)
    if error and error.code is CODES["peer-memory"]:  # The rank whose memory they were reading may have died.
        deaths = [exit_ for exit_ in all_exits if exit_.how in ("killed", "crashed", "out of memory")]
        return silent_exit(job, [exit_ for exit_ in deaths if exit_.rank not in (None, *error.ranks)]) or error
    return error or silent_exit(job, all_exits)


def _are_from_another_run(proofs: Sequence[Cause], own: Cause, job: Evidence, all_exits: Sequence[Exit]) -> bool:
    """An old log can lie in a job's folder. Its ranks did not fail in this job, and may have run on other hosts."""
    if not (own.start and own.start.is_uncaught and own.blame == "program" and own.confidence == "certain"):
        return False
    failed = {exit_.rank for exit_ in all_exits if exit_.how != "terminated"}
    files = {proof.start.file for proof in proofs if proof.start}
    names_its_host = any(clue.host for clue in job.clues if clue.file in files)
    is_contradicted = failed.issuperset(own.ranks) and all(failed.isdisjoint(proof.ranks) for proof in proofs)
    return (
        is_contradicted and all(proof.ranks for proof in proofs) and own.start.file not in files and not names_its_host
    )


def _proofs(job: Evidence, all_exits: Sequence[Exit]) -> Iterator[Cause]:
    places = job.places
    for kind in ("ecc-uncorrectable", "nvlink-uncorrectable"):
        if found := of_kind(job.clues, kind):
            cause = replace(of_ranks(job, found, all_exits), status="fail", confidence="certain")
            # Every rank that uses a bad link reports it.
            proven = in_order(map(places.host_of, found)) if kind == "ecc-uncorrectable" else ()
            failed_hosts = in_order(exit_.host for exit_ in all_exits if exit_.how != "terminated")
            suspects = cause.nodes or (failed_hosts if len(failed_hosts) == 1 else ())
            yield replace(cause, nodes=proven, suspects=suspects)
    if found := of_kind(job.clues, "node-lost"):
        nodes = in_order(places.name(node) for clue in found for node in lost_nodes(clue))
        ranks = [rank for node in nodes for rank in places.ranks_on(node)] or places.ranks_left_for(nodes)
        detail = (
            f"It names {name_hosts(nodes)}." if nodes else "The log does not name it: `sacct` or slurmctld's log does."
        )
        evidence = quotes(sorted(found, key=lambda clue: "nodes" not in clue.fields))[:2]
        yield Cause(
            CODES["node-lost"],
            "machine",
            "certain",
            detail,
            evidence,
            tuple(ranks),
            nodes,
            nodes,
            "fail",
            start=found[0],
        )


def _while_waiting(job: Evidence) -> Cause | None:
    if not_joined := of_kind(job.clues, *clues.NOT_JOINED):
        first = clues.earliest(not_joined)
        ranks = tuple(sorted(hangs.silent_ranks(job))) if first.kind == "rendezvous" else ()
        nodes = hosts_of(ranks, job.places)
        return Cause(CODES[first.kind], "setup", "likely", "", quotes([first]), ranks, nodes, start=first)
    if mismatch := hangs.mismatch(job):
        return mismatch
    hang = hangs.hang(job)
    return hang if hang and hang.ranks else (network.port_down(job) if job.waiting else None) or hang


def _last_resort(job: Evidence, all_exits: Sequence[Exit]) -> Cause | None:
    if nan := nan_loss(job):
        return nan
    if found := of_kind(job.clues, "unkillable"):
        nodes = in_order(map(job.places.host_of, found))
        return Cause(CODES["unkillable"], "unknown", "likely", "", quotes(found), (), nodes, nodes, start=found[0])
    terminated = [exit_.clue for exit_ in all_exits if exit_.how == "terminated"]
    failed = [exit_ for exit_ in all_exits if exit_.how != "terminated"]
    if not failed and (found := [*of_kind(job.clues, "signalled"), *terminated]):
        return Cause(CODES["signalled"], "unknown", "likely", evidence=quotes(found[:1]), start=found[0])
    found = of_kind(job.clues, "collective-error", "launcher-failed", "task-exit", "failed", *clues.BY_THE_SCHEDULER)
    if failed and not job.waiting:
        cause = of_exits([exit_ for exit_ in failed if exit_.clue is failed[0].clue], "unknown", "unknown", "possible")
        return replace(cause, start=None)
    return Cause(CODES["unknown"], "unknown", "possible", evidence=quotes(found)) if found else None
