"""Finds the ranks that failed with an error of their own, such as an exception or a NaN."""

from collections.abc import Sequence
from dataclasses import replace

from gpu_probe._explain.jobs import clues
from gpu_probe._explain.jobs.causes import CODES, Cause, hosts_of, in_order, quotes
from gpu_probe._explain.jobs.clues import Clue, Earliest, of_kind
from gpu_probe._explain.jobs.evidence import Evidence
from gpu_probe._explain.jobs.exits import Exit
from gpu_probe._explain.jobs.scheduler import by_the_scheduler
from gpu_probe._model.report import Blame, Confidence
from gpu_probe._parsers import error_text, job_lines

_ACTIONS = {"out-of-memory": "Lower the batch size or the sequence length, or check for other processes on the GPU."}
_BLAME: dict[str, Blame] = {
    **{cause: signature.blame for cause, signature in error_text.signatures().items()},
    "exception": "program",
    "container": "setup",
    "not-started": "setup",
}
_AS_OFTEN_THE_GPU = ("cudaErrorUnknown", "cudaErrorLaunchFailure", "cudaErrorLaunchTimeout")
"""The CUDA errors that a lost GPU gives as well as a bug in a kernel."""


def own_error(job: Evidence, all_exits: Sequence[Exit]) -> Cause | None:
    errors = _not_caught(job, _not_caused_by_others(job, of_kind(job.clues, *clues.OWN_ERRORS)), all_exits)
    if not errors and any(exit_.code == 1 for exit_ in all_exits) and not job.waiting:
        # Python exits with 1 after an exception. The progress lines after it were then only flushed late.
        errors = [clue for clue in job.survived if "exception" in clue.fields][-1:]
    if not errors:
        return None
    first = clues.earliest(errors)
    # One failure can print several errors, and the most specific one names the cause.
    of_the_same_rank = [clue for clue in errors if (clue.speaker, clue.rank) == (first.speaker, first.rank)]
    named = min([first, *of_the_same_rank], key=_vagueness)
    if named.kind == "nan":
        return nan_loss(job) or _nan_exception(job, errors, all_exits)
    alike = [clue for clue in errors if (_kind(clue), _class(clue)) == (_kind(named), _class(named))]
    start = Earliest([named])
    alike = [named, *(clue for clue in alike if clue.file == named.file or not start.precedes(clue))]
    return replace(of_ranks(job, alike, all_exits), start=first)


def _kind(clue: Clue) -> str:
    """A container's error can have a known cause."""
    cause = clue.fields.get("cause", "unknown") if clue.kind == "container" else "unknown"
    return clue.kind if cause == "unknown" else cause


def _vagueness(clue: Clue) -> int:
    """NCCL first reports an "unhandled cuda error", and only then which error it was."""
    if _kind(clue) in ("exception", "container"):
        return 2
    return int(clue.kind == "cuda-error" and not error_text.cuda_error(clue.text))


def _class(clue: Clue) -> str | None:
    return clue.fields.get("exception") if clue.kind == "exception" else None


def _not_caused_by_others(job: Evidence, errors: Sequence[Clue]) -> list[Clue]:
    """Drops the errors that came after the job was told to end, or after the same rank had lost its peer."""
    ended = Earliest(of_kind(job.clues, "teardown", "signalled", *clues.BY_THE_SCHEDULER))
    timeouts = Earliest(of_kind(job.clues, "timeout"))
    first_waits: dict[int | None, Clue] = {}
    for clue in job.waiting:
        if clue.kind != "collective-error":
            first_waits.setdefault(job.waiter(clue), clue)

    def follows(error: Clue) -> bool:
        if (rank := job.places.rank_of(error)) is None:
            return timeouts.precedes(error)
        return rank in first_waits and first_waits[rank].is_before(error)

    # An error in another file cannot be placed before Slurm's line, so it counts only if it surely ended its rank.
    if (scheduler := by_the_scheduler(job)) and (end := scheduler.start) and end.line:
        errors = [error for error in errors if error.is_uncaught or error.is_before(end)]
    return [error for error in errors if not ended.precedes(error) and not follows(error)]


def _not_caught(job: Evidence, errors: list[Clue], all_exits: Sequence[Exit]) -> list[Clue]:
    """Drops the exceptions that ended no process, if the job's end has another explanation."""
    uncaught = {error.rank for error in errors if error.is_uncaught}
    explained = uncaught | job.waiting_ranks
    if not (uncaught or of_kind(job.clues, "timeout") or by_the_scheduler(job)):
        return errors
    if any(exit_.code and exit_.rank not in explained for exit_ in all_exits):
        return errors

    def is_caught(error: Clue) -> bool:
        is_of_python = error.fields.get("exception", job_lines.CPP) != job_lines.CPP
        # A CUDA error lasts, so a program cannot recover from it.
        can_be_caught = is_of_python and not error.is_uncaught and error.kind not in clues.CUDA_ERRORS
        return can_be_caught and job.may_have_gone_on_after(error)

    return [error for error in errors if not is_caught(error)]


def of_ranks(job: Evidence, errors: Sequence[Clue], all_exits: Sequence[Exit]) -> Cause:
    """Describes the same error on one or more ranks."""
    first, places = errors[0], job.places
    kind = _kind(first)
    ranks = {rank for clue in errors if (rank := places.rank_of(clue)) is not None}
    guessed = [] if ranks else _exits_after(job, errors, all_exits)
    ranks |= {exit_.rank for exit_ in guessed if exit_.rank is not None}
    nodes = in_order((*map(places.host_of, errors), *(exit_.host for exit_ in guessed)))
    if guessed and len(nodes) == 1:  # With the host, a local rank gives the rank.
        ranks |= {rank for clue in errors if (rank := places.rank_of(replace(clue, host=nodes[0]))) is not None}
    is_fatal = first.is_uncaught or bool(guessed) or any(exit_.rank in ranks for exit_ in all_exits)
    confidence: Confidence = "certain" if is_fatal else "likely"
    is_ambiguous = kind in clues.CUDA_ERRORS
    if is_ambiguous:
        # The same error on several nodes at once is not the hardware of each.
        confidence = "likely" if len(nodes) > 1 else "possible"
    if kind == "collective-mismatch":  # The rank that notices it need not be the one that differs.
        ranks, nodes = set(), ()
    suspects = nodes if kind == "peer-memory" or (len(nodes) == 1 and (is_ambiguous or kind == "no-gpu")) else ()
    name = _class(first) or (is_ambiguous and error_text.cuda_error(first.text))
    detail = f"It is {name}." if name else ""
    if (is_ambiguous or kind in clues.PROOFS) and len(ranks) == 1 and (address := places.pci_addresses.get(min(ranks))):
        detail += f" The rank's GPU is at {address}."
    if not ranks and kind != "collective-mismatch":
        detail += _without_a_global_rank([*errors, *(exit_.clue for exit_ in guessed)])
    return Cause(
        CODES[kind],
        "unknown" if name in _AS_OFTEN_THE_GPU else _BLAME[kind],
        confidence,
        detail.strip(),
        quotes([first, *(exit_.clue for exit_ in guessed[:1])]),
        tuple(sorted(ranks)),
        nodes,
        suspects,
        action=_ACTIONS.get(kind),
        start=first,
    )


def _without_a_global_rank(found: Sequence[Clue]) -> str:
    for field, words in (("local_rank", "local rank {}"), ("group_rank", "rank {} of a process group")):
        if len(numbers := {clue.fields[field] for clue in found if field in clue.fields}) == 1:
            return f" It happened on {words.format(*numbers)}, and the logs do not show the global rank."
    return ""


def _exits_after(job: Evidence, errors: Sequence[Clue], all_exits: Sequence[Exit]) -> list[Exit]:
    """Returns the exits that belong to errors which carry no rank, as before `init_process_group`."""
    speakers, is_abort = {clue.speaker for clue in errors}, errors[0].fields.get("exception") == job_lines.CPP
    hosts, start = set(map(job.places.host_of, errors)), Earliest(errors)
    files, local_ranks = {clue.file for clue in errors}, {clue.number("local_rank") for clue in errors}

    def fits(exit_: Exit) -> bool:
        if exit_.rank in job.waiting_ranks or (exit_.how != "aborted" if is_abort else exit_.code != 1):
            return False
        if None not in hosts and exit_.host not in hosts:
            return False
        if exit_.clue.file not in files:  # torchrun can give each rank a log of its own.
            return None in local_ranks or exit_.clue.number("local_rank") in local_ranks
        return start.precedes(exit_.clue) and (exit_.clue.speaker in speakers or exit_.host in hosts)

    fitting = [*filter(fits, all_exits)]
    others_failed_too = any(job.waiter(clue) is None for clue in job.waiting if "exception" in clue.fields)
    if not others_failed_too:
        return fitting
    noticed = next((clue.pid for clue in of_kind(job.clues, "worker-exit") if start.precedes(clue)), None)
    first = next((exit_ for exit_ in fitting if noticed and exit_.clue.pid == noticed), fitting[0] if fitting else None)
    return [exit_ for exit_ in fitting if first and exit_.clue is first.clue]


def nan_loss(job: Evidence) -> Cause | None:
    """After the next all-reduce every rank has the NaN, so only those of the first step count."""
    if not (losses := of_kind(job.clues, "nan-loss")):
        return None
    first = min(losses, key=lambda clue: clue.number("step") or 0) if "step" in losses[0].fields else losses[0]
    alike = [clue for clue in losses if "step" in first.fields and clue.fields.get("step") == first.fields["step"]]
    ranks = {rank for clue in (first, *alike) if (rank := job.places.rank_of(clue)) is not None}
    # Many programs log only the mean over all ranks, and only on rank 0.
    if ranks <= {0} and len({job.places.rank_of(clue) for clue in losses}) == 1:
        if of_kind(job.clues, "nan"):
            return None
        ranks = set()
    return _nan_on(job, tuple(sorted(ranks)), first)


def _nan_exception(job: Evidence, errors: Sequence[Clue], all_exits: Sequence[Exit]) -> Cause:
    raised = of_kind(errors, "nan")
    return _nan_on(job, of_ranks(job, raised, all_exits).ranks, raised[0])


def _nan_on(job: Evidence, ranks: tuple[int, ...], first: Clue) -> Cause:
    if len(ranks) > max(1, job.places.world_size / 2):
        detail = "Most ranks have it at once, so the logs do not show where it began."
        return Cause(CODES["nan"], "unknown", "possible", detail, quotes([first]), start=first)
    nodes = hosts_of(ranks, job.places)
    return Cause(CODES["nan"], "unknown", "likely", "", quotes([first]), ranks, nodes, nodes, start=first)
