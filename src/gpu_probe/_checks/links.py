"""Each GPU's own rail, between two nodes at a time. Only many such pairs say who is at fault: see `_judge/links.py`."""

from collections.abc import Iterator

from gpu_probe._checks import seated
from gpu_probe._checks.spec import Check, Task
from gpu_probe._system import scratch
from gpu_probe._traffic import Traffic, timing_of

_SIBLING_SECONDS = 5


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._workloads import bandwidth, collectives

    seat = seated.seat(task)

    def with_the_other_rails() -> None:
        """Rails that share an adapter must share it while they are timed, too."""
        scratch.wait_for_siblings(seat.key.partition("/")[0], task.slot or 0, seat.beside, _SIBLING_SECONDS)

    with seated.team(task) as team:
        timed = bandwidth.by_size(team, seated.largest(task, seated.GIB), with_the_other_rails)
        yield timed
        # By what the link has shown that it can carry in time.
        yield collectives.check_all(team, min(seated.large(task), timed.timings[-1].size_bytes // 64), small_too=False)


CHECK = Check(
    name="links",
    proves="Every GPU's rail carries right values between nodes, at its peers' speed and near its port's rate.",
    level="quick",
    scope="pairs",
    stage="fabric",
    reading=Traffic,
    measure=measure,
    has_all=lambda seen, slot, slots: len(seated.verified(seen)) > 1 and bool(timing_of(seen)),
    deadline=lambda config: 3 * config.fabric.patience,
)
