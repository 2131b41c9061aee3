"""Runs the train stage: starts this node's torchrun, and finds the rank that is at fault if training stops."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe._engine import placement, stall, torchrun, worker
from gpu_probe._engine.channel import Hello
from gpu_probe._engine.deadline import Deadline
from gpu_probe._engine.stages.node import ON_SLICES
from gpu_probe._engine.supervisor import Supervisor
from gpu_probe._engine.worker_group import EXITED, FROZEN, Worker, WorkerGroup
from gpu_probe._model.check import Check, TrainingCheck
from gpu_probe._model.errors import SetupError
from gpu_probe._model.records import Devices, Outcome, Reading
from gpu_probe._parsers import error_text
from gpu_probe._platform import storage_access
from gpu_probe._rules.outcomes import is_secondary_failure

_SHUTDOWN_SECONDS = 10
_LOG_INTERVAL_SECONDS = 60
_POLLS_PER_SECOND = 1000  # All nodes together ask the storage this often whether training has been called off.


def run(supervisor: Supervisor, checks: Sequence[Check[Any]], devices: Devices, phase_file: Path | None) -> None:
    """Records an outcome of each check for every local rank. One torchrun serves all the checks."""
    if not devices.local_size or any(gpu.is_slice for gpu in devices.gpus):
        _call_off(supervisor, checks, ON_SLICES, ON_SLICES)
    else:
        if phase_file:
            phase_file.write_text(checks[0].name)
        ranks = f"{devices.local_size} of this node's ranks" if devices.local_size > 1 else "this node's rank"
        supervisor.announce(checks[0], f"starting {ranks}")
        try:
            training = _Training(supervisor, checks, devices, phase_file)
        except SetupError as error:
            _call_off(supervisor, checks, worker.outcome_of(error, ""), stall.CANCELLED)
        else:
            training.run()
    for check in checks:
        supervisor.log_findings(check)


def _call_off(supervisor: Supervisor, checks: Sequence[Check[Any]], first: Outcome, later: Outcome) -> None:
    for check in checks:
        supervisor.leave_out(check, first if check is checks[0] else later)
    supervisor.plan.attempt.cancel_training()


class _Training:
    def __init__(
        self, supervisor: Supervisor, checks: Sequence[Check[Any]], devices: Devices, phase_file: Path | None
    ) -> None:
        self._supervisor, self._checks, self._devices, self._phase_file = supervisor, checks, devices, phase_file
        self._attempt, self._group = supervisor.plan.attempt, WorkerGroup(supervisor)
        self._joined: dict[int, Hello] = {}
        self._sigterm_times: dict[int, float] = {}
        self._failures: list[Outcome] = []
        self._pending = {local_rank: list(checks) for local_rank in range(devices.local_size)}
        self._announced: set[str] = set()
        self._is_called_off, self._next_poll, self._next_log = False, 0.0, 0.0
        self._is_stepping = False
        """False while a check sets up its model, for which it has more time than for a step."""
        self._deadline = Deadline(supervisor.clock, progress_timeout=checks[0].deadline(supervisor.config))

        node, address = supervisor.journal.node, supervisor.scratch / "ranks.sock"
        rendezvous_timeout = self._deadline.progress_timeout + supervisor.config.timeouts.step
        command = torchrun.command(supervisor.plan, node, devices.local_size, rendezvous_timeout, str(address))
        env = {**supervisor.environment(devices.local_size), **placement.variables(None), **torchrun.RANK_ENV}
        self._listener = supervisor.transport.listen(address, devices.local_size)
        self._torchrun = self._group.start_agent(
            command, env, self._attempt.log_path(checks[0].name, node), self._listener
        )

    def run(self) -> None:
        with self._listener:
            for sender, message in self._group.watch(self._is_over):
                if isinstance(message, Hello):
                    self._send_requests(sender, message)
                elif isinstance(message, Reading):
                    self._record_reading(message)
                elif isinstance(message, Outcome):
                    self._record(message)
                elif sender.local_rank is not None and sender.local_rank in self._pending:
                    self._note_exit(sender.local_rank)
            self._account_for_pending()

            # The first node's torchrun holds the rendezvous store, which the other nodes need until they are done.
            shutdown = Deadline(self._supervisor.clock, _SHUTDOWN_SECONDS)
            while not self._failures and self._torchrun.exit_code() is None and not shutdown.has_passed():
                self._supervisor.wait()
            self._group.terminate()
        for check in self._checks:
            if isinstance(check, TrainingCheck) and check.clean_up:
                with storage_access.to(self._attempt.path):
                    check.clean_up(self._attempt.path)

    def _is_over(self) -> bool:
        # With NCCL, only the run folder shows that a rank on another node is gone.
        if not self._is_called_off and (now := self._supervisor.clock.monotonic()) >= self._next_poll:
            self._next_poll = now + max(1, len(self._supervisor.plan.node_list.nodes) / _POLLS_PER_SECOND)
            if self._attempt.training_is_called_off():
                self._is_called_off = True
                self._deadline.shorten()
        return not self._pending or self._deadline.has_passed()

    def _send_requests(self, rank: Worker, hello: Hello) -> None:
        self._joined[hello.local_rank] = hello
        last_rank = self._devices.local_size - 1
        for check in self._checks:
            request = self._supervisor.request(check, hello.local_rank, self._devices.gpus, drill_rank=last_rank)
            rank.channel.send(replace(request, is_last=check is self._checks[-1]))

    def _record_reading(self, reading: Reading) -> None:
        self._supervisor.journal.write(reading)
        check, now = self._pending[reading.local_rank or 0][0], self._supervisor.clock.monotonic()
        if reading.check not in self._announced:
            self._announced.add(reading.check)
            self._supervisor.announce(check)
            self._next_log = now + _LOG_INTERVAL_SECONDS
        elif now >= self._next_log and (progress := self._progress_of(check, reading)):
            self._supervisor.announce(check, progress)
            self._next_log = now + _LOG_INTERVAL_SECONDS
        self._is_stepping, self._deadline.progress_timeout = True, self._supervisor.config.timeouts.step
        self._deadline.note_progress()

    def _progress_of(self, check: Check[Any], reading: Reading) -> str:
        if isinstance(check, TrainingCheck) and check.progress:
            with contextlib.suppress(msgspec.ValidationError):  # The report tells of an impossible reading.
                return check.progress(reading.decoded(check.reading))
        return ""

    def _begin(self, check: Check[Any]) -> None:
        """Gives a check the time to build its own model, once every local rank has reached it."""
        have_arrived = all(pending[0] is check for pending in self._pending.values())
        if have_arrived and isinstance(check, TrainingCheck) and check.is_a_load_of_its_own and not self._failures:
            self._is_stepping, self._deadline.progress_timeout = False, check.deadline(self._supervisor.config)
            if self._phase_file:
                self._phase_file.write_text(check.name)

    def _note_exit(self, local_rank: int) -> None:
        if self._supervisor.last_stack(local_rank):
            # The stack shows a SIGTERM, with which torchrun ends the other ranks when one has failed.
            # The outcome of the rank that failed may still be on its way.
            self._sigterm_times[local_rank] = self._supervisor.stack_time(local_rank)
            self._deadline.shorten()
        elif not self._supervisor.interruption_after_a_death():
            self._crashed(local_rank, EXITED)

    def _account_for_pending(self) -> None:
        """Records an outcome for each rank that has not reported one."""
        is_ending = self._sigterm_times or self._torchrun.exit_code() is not None
        if is_ending and self._pending and not self._failures:
            self._supervisor.interruption_after_a_death()
        if interruption := self._supervisor.interruption():
            for local_rank in sorted(self._pending):
                self._finish(local_rank, interruption)
            return
        if is_ending and len(self._joined) < self._devices.local_size:
            self._name_early_exit()
        if self._sigterm_times:
            first, time = min(self._sigterm_times.items(), key=lambda item: item[1])
            # torchrun sends SIGTERM only after a failure, so a SIGTERM before all failures came from elsewhere.
            if all(is_secondary_failure(failure) and failure.time > time for failure in self._failures):
                self._crashed(first, "the rank was ended by a SIGTERM from outside the job")
        if self._is_called_off or not all(map(is_secondary_failure, self._failures)):
            for local_rank in sorted(self._pending):
                self._finish(local_rank, self._stalled(local_rank) if self._is_stuck(local_rank) else stall.CANCELLED)
        elif not self._failures and self._torchrun.exit_code() is not None:
            output = self._torchrun.output_tail()
            errors = [line.strip() for line in output.splitlines() if "Error" in line and ": " in line]
            detail = f"torchrun {self._torchrun.how_it_ended()}" + (f": {errors[-1][:400]}" if errors else "")
            for local_rank in sorted(self._pending):
                self._finish(local_rank, Outcome(check="", state="raised", detail=detail, trace=output))
        else:
            self._find_stalled_ranks()

    def _name_early_exit(self) -> None:
        """Names a rank that exited before it had connected. An error that ends all ranks is reported as torchrun's."""
        self._torchrun.how_it_ended()  # This waits briefly for the end of its output.
        failed = torchrun.first_failure(self._torchrun.output_tail(100_000))
        never_joined = self._pending.keys() - self._joined.keys()
        if failed and failed.local_rank in never_joined and (self._joined or failed.code < 0):
            detail = f"the rank ended with code {failed.code} before it had started"
            self._crashed(failed.local_rank, detail, failed.rank)

    def _find_stalled_ranks(self) -> None:
        """Runs after the deadline, or after this node's ranks have lost a peer whose deadline came first."""
        is_late, started = not self._failures, torchrun.started(self._torchrun)
        alive = (self._joined.keys() & self._pending.keys()) - self._sigterm_times.keys()
        stacks = self._supervisor.stacks({local_rank: self._joined[local_rank].pid for local_rank in alive})
        for local_rank in sorted(self._pending):
            silent = None if local_rank in self._joined else started.get(local_rank)
            if stacks.get(local_rank) == "":
                self._crashed(local_rank, FROZEN)
            elif silent and silent.seconds >= self._deadline.progress_timeout / 2:
                detail = f"the rank never joined: its Python has not started in {silent.seconds:.0f} s"
                self._crashed(local_rank, detail, silent.rank)
            else:
                is_stalled = is_late or self._is_stuck(local_rank)
                self._finish(local_rank, self._stalled(local_rank) if is_stalled else stall.CANCELLED)

    def _is_stuck(self, local_rank: int) -> bool:
        return stall.is_stuck(
            self._supervisor.progress(local_rank), self._deadline.progress_timeout, self._supervisor.clock
        )

    def _stalled(self, local_rank: int) -> Outcome:
        supervisor = self._supervisor
        stack = supervisor.last_stack(local_rank)
        if not stack and local_rank in self._joined:
            stack = supervisor.stacks({local_rank: self._joined[local_rank].pid})[local_rank]
        stack, timeout = stack or self._torchrun.output_tail(), self._deadline.progress_timeout
        return stall.outcome(self._supervisor.progress(local_rank), stack, timeout, self._is_stepping, supervisor.clock)

    def _crashed(self, local_rank: int, detail: str, rank: int | None = None) -> None:
        detail, trace = detail + stall.location(self._supervisor.progress(local_rank)), self._torchrun.output_tail()
        self._finish(local_rank, Outcome(check="", rank=rank, state="crashed", detail=detail, trace=trace))

    def _finish(self, local_rank: int, outcome: Outcome) -> None:
        rank = self._joined[local_rank].rank if local_rank in self._joined else outcome.rank
        self._record(replace(outcome, check=self._pending[local_rank][0].name, local_rank=local_rank, rank=rank))

    def _record(self, outcome: Outcome) -> None:
        outcome = error_text.classified(outcome)
        self._supervisor.journal.write(outcome)
        _, *later = self._pending.pop(outcome.local_rank or 0)
        if outcome.state == "done":
            if later:
                self._pending[outcome.local_rank or 0] = later
                self._begin(later[0])
            return
        for check in later:
            cancelled = replace(stall.CANCELLED, check=check.name, local_rank=outcome.local_rank, rank=outcome.rank)
            self._supervisor.journal.write(cancelled)
        if not is_secondary_failure(outcome):
            self._attempt.cancel_training()
        if not self._failures:
            self._deadline.start_grace()
        self._failures.append(outcome)
