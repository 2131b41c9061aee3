"""Starts this node's torchrun and watches its ranks, which call in on a local socket and are served like workers."""

import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe._engine import placement, stall, torchrun, worker
from gpu_probe._engine.channel import Channel, Hello
from gpu_probe._engine.supervisor import GRACE_SECONDS, Supervisor
from gpu_probe._model.check import Check, TrainingCheck
from gpu_probe._model.errors import SetupError
from gpu_probe._model.records import Gpu, Outcome, Reading
from gpu_probe._parsers import error_text
from gpu_probe._platform import progress_marker
from gpu_probe._rules.outcomes import is_secondary_failure

_SHUTDOWN_SECONDS = 10
_LOOKS_A_SECOND = 1000  # By all nodes together, at whether training has been called off.

Checks = Sequence[Check[Any]]


def measure(supervisor: Supervisor, checks: Checks, gpus: Sequence[Gpu], local_size: int) -> None:
    """Ends with an outcome of each check on record for every local rank."""
    starting = f"starting {local_size} of this node's ranks" if local_size > 1 else "starting this node's rank"
    supervisor.announce(checks[0], starting)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(supervisor.scratch / "ranks.sock"))
        listener.listen(local_size)
        try:
            watch = _Watch(supervisor, checks, gpus, local_size, listener)
        except SetupError as setup_error:
            supervisor.leave_out(checks[0], worker.outcome_of(setup_error, checks[0].name))
            for check in checks[1:]:
                supervisor.leave_out(check, stall.CANCELLED)
            supervisor.plan.attempt.call_off_training()
            return
        watch.run()


class _Watch:
    def __init__(
        self, supervisor: Supervisor, checks: Checks, gpus: Sequence[Gpu], local_size: int, listener: socket.socket
    ) -> None:
        self._supervisor, self._gpus, self._slots, self._listener = supervisor, gpus, local_size, listener
        self._attempt, node = supervisor.plan.attempt, supervisor.journal.node
        output = self._attempt.log_path(checks[0].name, node)
        self._open: dict[Channel, Hello | None] = {}
        self._ranks: dict[int, Hello] = {}
        self._terminated: dict[int, float] = {}
        self._failures: list[Outcome] = []
        self._to_do = {local_rank: list(checks) for local_rank in range(local_size)}
        self._checks = checks
        self._announced: set[str] = set()
        self._is_called_off, self._next_look = False, 0.0
        self._allowed = checks[0].deadline(supervisor.config)
        self._deadline = time.monotonic() + self._allowed
        timeout_seconds = self._allowed + supervisor.config.timeouts.step
        command = torchrun.command(supervisor.plan, node, local_size, timeout_seconds, listener.getsockname())
        self._torchrun = supervisor.start(
            command, output, {**placement.variables(None), **torchrun.RANK_ENV}, local_size
        )

    def run(self) -> None:
        supervisor = self._supervisor
        while self._to_do and time.monotonic() < self._deadline and not supervisor.interruption("", None):
            ready = supervisor.wait([self._listener, *self._open])
            if not ready and self._torchrun.exit_code() is not None:
                break
            for source in ready:
                if isinstance(source, Channel):
                    self._read(source)
                else:
                    self._open[Channel(self._listener.accept()[0])] = None
            self._look_at_the_others()
        self._account_for_the_rest()

        # The first node's torchrun serves the others until they too are done.
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while not self._failures and self._torchrun.exit_code() is None and time.monotonic() < deadline:
            supervisor.wait([])
        supervisor.stop([self._torchrun])
        for check in self._checks:
            if isinstance(check, TrainingCheck) and check.clean_up:
                check.clean_up(self._attempt.path)
        for channel in self._open:
            channel.close()

    def _read(self, channel: Channel) -> None:
        messages = channel.receive()
        if messages is None:
            channel.close()
            hello = self._open.pop(channel)
            if hello and hello.local_rank in self._to_do:
                self._note_vanished(hello.local_rank)
        for message in messages or ():
            if isinstance(message, Hello):
                self._open[channel] = self._ranks[message.local_rank] = message
                self._torchrun.adopt(message.pid)
                for check in self._to_do[message.local_rank]:
                    request = self._supervisor.request(check, message.local_rank, self._gpus)
                    is_last = check is self._to_do[message.local_rank][-1]
                    channel.send(
                        replace(request, progress_file=str(self._progress_file(message.local_rank)), is_last=is_last)
                    )
            elif isinstance(message, Outcome):
                self._record(message)
            elif isinstance(message, Reading):
                self._supervisor.journal.write(message)
                self._note_progress(message)

    def _note_vanished(self, local_rank: int) -> None:
        if not self._supervisor.last_stack(local_rank):
            self._crashed(local_rank, "the rank died without a word")
        else:
            # By TERM, which is how torchrun ends a failed rank's siblings. News of that rank may still be on its way.
            self._terminated[local_rank] = self._supervisor.stack_time(local_rank)
            self._end_soon()

    def _note_progress(self, reading: Reading) -> None:
        if reading.check not in self._announced:
            self._announced.add(reading.check)
            self._allowed = self._supervisor.config.timeouts.step
            self._supervisor.announce(self._to_do[reading.local_rank or 0][0])
        if not self._failures and not self._terminated and not self._is_called_off:
            self._deadline = time.monotonic() + self._allowed

    def _look_at_the_others(self) -> None:
        """With NCCL nothing else tells that a rank on another node is gone."""
        if not self._is_called_off and (now := time.monotonic()) >= self._next_look:
            self._next_look = now + max(1, len(self._supervisor.plan.node_list.nodes) / _LOOKS_A_SECOND)
            if self._attempt.training_is_called_off():
                self._is_called_off = True
                self._end_soon()

    def _end_soon(self) -> None:
        self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)

    def _account_for_the_rest(self) -> None:
        if interruption := self._supervisor.interruption("", None):
            for local_rank in sorted(self._to_do):
                self._finish(local_rank, interruption)
            return
        if len(self._ranks) < self._slots and (self._terminated or self._torchrun.exit_code() is not None):
            self._name_an_early_death()
        if self._terminated:
            first = min(self._terminated, key=self._terminated.__getitem__)
            # torchrun sends TERM only after a failure, so one that came before all of them was not its own.
            if all(
                is_secondary_failure(failure) and failure.time > self._terminated[first] for failure in self._failures
            ):
                self._crashed(first, "the rank was ended by TERM from outside")
        if self._is_called_off or not all(map(is_secondary_failure, self._failures)):
            for local_rank in sorted(self._to_do):
                self._finish(local_rank, self._stalled(local_rank) if self._is_stuck(local_rank) else stall.CANCELLED)
        elif not self._failures and self._torchrun.exit_code() is not None:
            output = self._torchrun.output_tail()
            said = [line.strip() for line in output.splitlines() if "Error" in line and ": " in line]
            detail = f"torchrun {self._torchrun.how_it_ended()}" + (f": {said[-1][:400]}" if said else "")
            for local_rank in sorted(self._to_do):
                self._finish(local_rank, Outcome(check="", state="raised", detail=detail, trace=output))
        else:
            self._look_for_the_culprit()

    def _name_an_early_death(self) -> None:
        """Of a rank that had not called in. An error that ends all of them is torchrun's to tell."""
        self._torchrun.how_it_ended()  # Waits a moment for its last words.
        death = torchrun.first_death(self._torchrun.output_tail(100_000))
        if (
            death
            and death.local_rank in self._to_do
            and death.local_rank not in self._ranks
            and (self._ranks or death.code < 0)
        ):
            self._crashed(death.local_rank, f"the rank ended with code {death.code} before it had started", death.rank)

    def _look_for_the_culprit(self) -> None:
        """After the deadline, or after ranks here have lost a peer whose own deadline came first."""
        is_late, started = not self._failures, torchrun.started(self._torchrun)
        alive = {
            local_rank: hello.pid for local_rank, hello in self._ranks.items() if local_rank not in self._terminated
        }
        stacks = self._supervisor.stacks(
            {local_rank: pid for local_rank, pid in alive.items() if local_rank in self._to_do}
        )
        for local_rank in sorted(self._to_do):
            if stacks.get(local_rank) == "":
                self._crashed(local_rank, "the rank is frozen, and does not even react to a signal")
            elif (
                local_rank not in self._ranks
                and local_rank in started
                and started[local_rank].seconds >= self._allowed / 2
            ):
                rank, seconds = started[local_rank]
                self._crashed(local_rank, f"the rank never joined: its Python has not started in {seconds:.0f} s", rank)
            else:
                self._finish(
                    local_rank, self._stalled(local_rank) if is_late or self._is_stuck(local_rank) else stall.CANCELLED
                )

    def _place(self, local_rank: int) -> progress_marker.Place | None:
        return progress_marker.read(self._progress_file(local_rank))

    def _progress_file(self, local_rank: int) -> Path:
        return self._supervisor.scratch / f"trail-{local_rank}"

    def _is_stuck(self, local_rank: int) -> bool:
        return stall.is_stuck(self._place(local_rank), self._allowed)

    def _stalled(self, local_rank: int) -> Outcome:
        stack = self._supervisor.last_stack(local_rank)
        if not stack and local_rank in self._ranks:
            stack = self._supervisor.stacks({local_rank: self._ranks[local_rank].pid})[local_rank]
        return stall.outcome(
            self._place(local_rank), stack or self._torchrun.output_tail(), self._allowed, bool(self._announced)
        )

    def _crashed(self, local_rank: int, detail: str, rank: int | None = None) -> None:
        detail += stall.whereabouts(self._place(local_rank))
        self._finish(
            local_rank, Outcome(check="", rank=rank, state="crashed", detail=detail, trace=self._torchrun.output_tail())
        )

    def _finish(self, local_rank: int, outcome: Outcome) -> None:
        rank = self._ranks[local_rank].rank if local_rank in self._ranks else outcome.rank
        self._record(replace(outcome, check=self._to_do[local_rank][0].name, local_rank=local_rank, rank=rank))

    def _record(self, outcome: Outcome) -> None:
        outcome = error_text.classified(outcome)
        self._supervisor.journal.write(outcome)
        _, *later = self._to_do.pop(outcome.local_rank or 0)
        if outcome.state == "done":
            self._to_do |= {outcome.local_rank or 0: later} if later else {}
            return
        for check in later:
            cancelled = replace(stall.CANCELLED, check=check.name, local_rank=outcome.local_rank, rank=outcome.rank)
            self._supervisor.journal.write(cancelled)
        if not is_secondary_failure(outcome):
            self._attempt.call_off_training()
        if not self._failures:
            self._deadline = time.monotonic() + GRACE_SECONDS
        self._failures.append(outcome)
