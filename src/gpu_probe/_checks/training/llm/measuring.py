"""Runs one rank's training for the planned time, and stores its results every few seconds."""

import math
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpu_probe._checks.compute import throughput
from gpu_probe._checks.training import frame
from gpu_probe._checks.training.llm import readings
from gpu_probe._checks.training.llm.readings import Alone, End, Plan, Progress, Unsuited, Window
from gpu_probe._model.gpu_state import Sample
from gpu_probe._model.task import Task
from gpu_probe._platform import awake_clock

if TYPE_CHECKING:
    from gpu_probe._checks.training.llm.workloads.layout import Layout
    from gpu_probe._checks.training.llm.workloads.trainer import NodeSteps, Step, Trainer
    from gpu_probe._checks.workloads.group import Group

_MIN_WINDOWS, _MIN_WINDOW_SECONDS, _MAX_WINDOW_SECONDS = 4, 2, 10
_ALONE_SECONDS, _ALONE_SECONDS_ON_THE_CPU = 0.6, 0.02
_WINDOWS_PER_ALONE = 3
_TURN_FACTOR = 1.6


def measure(task: Task) -> Iterator[Progress]:
    group = frame.join(task.config, task.gpus, "gpu_probe._checks.training.llm.workloads.trainer")
    from gpu_probe._checks.training.llm.workloads import layout, trainer

    seed, is_deep = task.config.train.seed, task.config.level == "deep"
    agreed = layout.agree(group, len(task.gpus), seed, readings.settings_of(task.config), fills_memory=is_deep)
    if isinstance(agreed, Unsuited):
        yield Progress(unsuited=agreed)
        return
    node_steps = trainer.within_the_node(group, agreed, seed) if agreed.across else None
    training = trainer.Trainer(group, agreed, seed)
    with awake_clock.running() as clock:  # The time of a suspension is no part of the burn-in.
        yield from _Run(task, group, agreed, training, clock).readings(node_steps)
    training.model.release()


class _Run:
    def __init__(
        self, task: Task, group: "Group", layout: "Layout", trainer: "Trainer", clock: awake_clock.AwakeClock
    ) -> None:
        self._task, self._group, self._layout, self._trainer, self._clock = task, group, layout, trainer, clock
        self._seconds = readings.planned_seconds(task.config)
        # Each window must end well within the time that the supervisor allows between two readings.
        longest = min(_MAX_WINDOW_SECONDS, task.config.timeouts.step / _MIN_WINDOWS)
        self._window_seconds = min(longest, max(_MIN_WINDOW_SECONDS, self._seconds / _MIN_WINDOWS))
        self._began = self._window_began = clock.monotonic()

    def readings(self, node_steps: "NodeSteps | None") -> Iterator[Progress]:
        trainer, steps, windows = self._trainer, list["Step"](), 0
        is_closing = False
        while True:
            steps.append(step := trainer.step(self._is_due, is_last=is_closing))
            if trainer.steps_taken == 1:
                yield Progress(plan=self._plan(step, node_steps))
            if step.dissent:
                yield Progress(dissent=step.dissent)
            is_window_over, is_time_up = step.is_due
            is_broken = not step.is_finite or not trainer.electorate.voters
            has_done_enough = is_time_up and trainer.steps_taken >= readings.MIN_STEPS
            # Several ranks add a common step, in which a late fault of the collectives or of the optimizer shows.
            is_last = is_broken or is_closing or (has_done_enough and self._group.size == 1)
            is_closing = has_done_enough
            if is_last or (is_window_over and not is_closing):
                is_timed_alone = trainer.steps_taken > readings.WARM_UP and not is_broken
                is_timed_alone &= windows <= _MIN_WINDOWS or windows % _WINDOWS_PER_ALONE == 0
                yield Progress(window=self._window(steps), alone=self._alone() if is_timed_alone else None)
                steps, windows, self._window_began = [], windows + 1, self._clock.monotonic()
            if is_last:
                yield Progress(end=self._end(step))
                return

    def _is_due(self) -> tuple[bool, bool]:
        """Returns whether the window is over, and whether the run is. A short run has its windows by steps."""
        now, taken = self._clock.monotonic(), self._trainer.steps_taken
        if taken <= readings.WARM_UP:
            return taken == readings.WARM_UP, False
        is_late = now - self._window_began >= self._window_seconds
        is_over = is_late if self._seconds else taken % (readings.MIN_STEPS // _MIN_WINDOWS) == 0
        return is_over, now - self._began >= self._seconds

    def _plan(self, first: "Step", node_steps: "NodeSteps | None") -> Plan:
        from gpu_probe._checks.workloads import devices

        layout, group = self._layout, self._group
        return Plan(
            shape=layout.shape,
            limit=layout.limit,
            alone=layout.lone_layer.shape,
            device=group.device.type,
            world=group.size,
            shards=layout.node.size(),
            ranks_per_gpu=layout.ranks_per_gpu,
            memory_mib=devices.memory_mib(group.device)[1],
            seconds_in_node=round(layout.seconds_in_node, 6),
            seconds_across_nodes=round(layout.seconds_across_nodes, 6),
            node_step=node_steps.seconds if node_steps else None,
            node_fingerprint=node_steps.fingerprint if node_steps else None,
            planned_seconds=self._seconds,
            first_step=(first.fingerprint, f"{layout.conditions[group.rank]:012x}"),
        )

    def _window(self, steps: Sequence["Step"]) -> Window:
        from gpu_probe._checks.workloads import devices

        seconds, loss = [step.seconds for step in steps], statistics.fmean(step.loss for step in steps)
        return Window(
            last_step=self._trainer.steps_taken,
            steps=len(steps),
            checked=sum(step.is_checked for step in steps),
            ended=round(self._clock.monotonic() - self._began, 3),
            seconds=round(sum(seconds), 6),
            median=round(statistics.median(seconds), 6),
            longest=round(max(seconds), 6),
            loss=round(loss, 4) if math.isfinite(loss) else None,
            memory_mib=devices.memory_mib(self._group.device)[0],
        )

    def _alone(self) -> Alone:
        """Ranks that share a GPU take turns by the clock, because NCCL's kernel for a barrier would use the GPU."""
        task, turns, samples = self._task, self._layout.ranks_per_gpu, list[Sample]()
        seconds = _ALONE_SECONDS if self._group.device.type == "cuda" else _ALONE_SECONDS_ON_THE_CPU
        turn = (task.local_rank or 0) // len(task.gpus) if task.gpus else 0
        turn_seconds, began = _TURN_FACTOR * seconds * (turns > 1), time.monotonic()
        time.sleep(turn * turn_seconds)
        tflops, results = self._layout.lone_layer.timed(
            seconds, lambda: samples.append(throughput.sample(frame.on_own_gpu(task)))
        )
        time.sleep(max(0, began + turns * turn_seconds - time.monotonic()))
        setting = frame.gpu_setting(task, self._group, samples)
        self._group.highest([0], "the timing of one layer")  # A wait for the slowest rank is no part of the next step.
        setting = replace(setting, processes=max(0, setting.processes - (turns - 1)))
        return Alone(float(f"{tflops:.5g}"), setting, results)

    def _end(self, last: "Step") -> End:
        from gpu_probe._checks.training.llm.workloads.checksums import fingerprint
        from gpu_probe._checks.workloads import repeatable

        electorate, group = self._trainer.electorate, self._group
        checksums, is_finite = self._trainer.model.final_weights()
        return End(
            steps=self._trainer.steps_taken,
            is_finite=is_finite and last.is_finite,
            is_voter=group.rank in electorate.voters,
            outvoted=group.size - len(electorate.voters),
            shard=group.rank % electorate.shards,
            replica=(fingerprint(checksums), repeatable.conditions(group.device)),
        )
