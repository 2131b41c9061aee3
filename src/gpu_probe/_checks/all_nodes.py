"""Every collective across all nodes at once: right values, and the bus bandwidth by size."""

from collections.abc import Iterator

from msgspec.structs import replace

from gpu_probe._checks import seated
from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._errors import NotApplicable
from gpu_probe._records import Finding
from gpu_probe._traffic import Traffic, timing_of

LOOK_AT_THE_SPINE = "The pairs do not show why: look at the switches' uplinks, routing and congestion, or run at deep."


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._workloads import bandwidth, collectives

    if seated.seat(task).nodes < 2:
        raise NotApplicable("it needs two nodes")
    with seated.team(task) as team:
        timed = bandwidth.by_size(team, seated.largest(task, 4 * seated.GIB))
        size = timed.timings[-1].size_bytes
        timed.timings = timed.timings if team.position == 0 else []  # All ranks' are the same.
        yield timed
        yield collectives.check_all(team, min(seated.large(task), size // 16))


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    timed, floor = timing_of(evidence.readings), evidence.config.limits.all_nodes_min_busbw
    if not timed:
        yield seated.NO_TIMING
        return
    yield Finding("pass", f"{seated.results(evidence.readings)}, on {timed.ranks:,} ranks; {seated.latency(timed)}.")
    gbps, name = max(timed.top_gbps), f"All-reduce of {seated.amount(timed.timings[-1].size_bytes)} across all"
    told = f"{name} at {gbps:.3g} GB/s"
    speed = Finding("skip", f"{told}; not judged.", value=round(gbps, 3), unit="GB/s", speed=name)
    if floor and not evidence.config.rehearsal:
        speed = replace(speed, status="pass", message=f"{told}.", limit=floor, source="limits.all_nodes_min_busbw")
        if gbps < floor:
            speed = replace(speed, status="fail", message=f"{told}, under the site's floor.", action=LOOK_AT_THE_SPINE)
    yield speed


CHECK = Check(
    name="all-nodes",
    proves="Six collectives give right values across all nodes at once, at a bandwidth that fits their links.",
    level="quick",
    scope="all-ranks",
    stage="fabric",
    reading=Traffic,
    measure=measure,
    judge=judge,
    deadline=seated.deadline,
)
