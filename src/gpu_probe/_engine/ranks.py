"""Starts this node's torchrun and watches its ranks, which call in on a local socket and are served like workers."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks.spec import Check
from gpu_probe._engine.channel import Channel, Hello
from gpu_probe._engine.supervisor import Supervisor
from gpu_probe._judge.collective import is_stranded
from gpu_probe._records import Gpu, Outcome, Reading, State
from gpu_probe._system import host, slurm

_LAST_WORDS_SECONDS = 2
_SHUTDOWN_SECONDS = 10
_CANCELLED: tuple[State, str] = ("cancelled", "ended because another rank on the node had failed")

# By default torch aborts a rank whose peer is gone, and the victim then looks like the culprit.
RANK_ENV = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "NCCL_ASYNC_ERROR_HANDLING": "0"}


def measure(supervisor: Supervisor, check: Check[Any], gpus: Sequence[Gpu], slots: int) -> None:
    """Ends with an outcome on record for every local rank."""
    supervisor.announce(check, f"starting {slots} of this node's ranks" if slots > 1 else "starting this node's rank")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(supervisor.scratch / "ranks.sock"))
        listener.listen(slots)
        _Watch(supervisor, check, gpus, slots, listener).run()


def _torchrun(supervisor: Supervisor, slots: int, patience: float, address: str) -> list[str]:
    """The static rendezvous: with c10d's, nodes advertise names that their peers may not resolve."""
    roster, settings = supervisor.plan.roster, supervisor.config.train
    if len(roster.nodes) == 1:
        master, port = "127.0.0.1", host.free_port()
    else:
        master, port = roster.master_addr or roster.nodes[0], slurm.job_port()
    options = {
        "nnodes": len(roster.nodes),
        "node-rank": roster.nodes.index(supervisor.journal.node),
        "nproc-per-node": slots,
        "max-restarts": 0,
        "rdzv-backend": "static",
        "rdzv-endpoint": f"{settings.master_addr or master}:{settings.master_port or port}",
        "rdzv-conf": f"timeout={int(patience)}",
    }
    tied = [sys.executable, "-m", "gpu_probe._engine.tether", str(os.getpid()), "torch.distributed.run"]
    launcher = [*tied, *(f"--{k}={v}" for k, v in options.items())]
    return [*launcher, "-m", "gpu_probe.train", f"--supervisor={address}"]


class _Watch:
    def __init__(
        self, supervisor: Supervisor, check: Check[Any], gpus: Sequence[Gpu], slots: int, listener: socket.socket
    ) -> None:
        self._supervisor, self._check, self._gpus, self._listener = supervisor, check, gpus, listener
        self._log = supervisor.plan.attempt.log_path(check.name, supervisor.journal.node)
        self._open: dict[Channel, Hello | None] = {}
        self._ranks: dict[int, Hello] = {}
        self._terminated: dict[int, float] = {}
        self._failures: list[Outcome] = []
        self._running = set(range(slots))
        self._stepping = False
        self._allowed = check.deadline(supervisor.config)
        self._deadline = time.monotonic() + self._allowed
        command = _torchrun(supervisor, slots, self._allowed + supervisor.config.timeouts.step, listener.getsockname())
        self._torchrun = supervisor.start(command, self._log, RANK_ENV, slots)

    def run(self) -> None:
        supervisor = self._supervisor
        while self._running and time.monotonic() < self._deadline and not supervisor.interruption("", None):
            ready = supervisor.wait([self._listener, *self._open])
            if not ready and self._torchrun.exit_code() is not None:
                break
            for source in ready:
                if isinstance(source, Channel):
                    self._read(source)
                else:
                    self._open[Channel(self._listener.accept()[0])] = None
        self._account_for_the_rest()

        # The first node's torchrun serves the others until they too are done.
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        while not self._failures and self._torchrun.exit_code() is None and time.monotonic() < deadline:
            supervisor.wait([])
        supervisor.stop([self._torchrun])
        for channel in self._open:
            channel.close()

    def _read(self, channel: Channel) -> None:
        messages = channel.receive()
        if messages is None:
            channel.close()
            hello = self._open.pop(channel)
            if hello and hello.slot in self._running:
                self._note_vanished(hello.slot)
        for message in messages or ():
            if isinstance(message, Hello):
                self._open[channel] = self._ranks[message.slot] = message
                self._torchrun.adopt(message.pid)
                channel.send(self._supervisor.request(self._check, message.slot, self._gpus))
            elif isinstance(message, Outcome):
                self._record(message)
            elif isinstance(message, Reading):
                self._supervisor.journal.write(message)
                self._note_progress()

    def _note_vanished(self, slot: int) -> None:
        if not self._supervisor.last_stack(slot):
            self._finish(slot, "crashed", "the rank died without a word")
        else:
            # By TERM, which is how torchrun ends a failed rank's siblings. News of that rank may still be on its way.
            self._terminated[slot] = self._supervisor.stack_time(slot)
            self._deadline = min(self._deadline, time.monotonic() + _LAST_WORDS_SECONDS)

    def _note_progress(self) -> None:
        if not self._stepping:
            self._stepping, self._allowed = True, self._supervisor.config.timeouts.step
            self._supervisor.announce(self._check)
        if not self._failures and not self._terminated:
            self._deadline = time.monotonic() + self._allowed

    def _account_for_the_rest(self) -> None:
        if self._terminated and not self._supervisor.interruption("", None):
            first = min(self._terminated, key=self._terminated.__getitem__)
            # torchrun sends TERM only after a failure, so one that came before all of them was not its own.
            if all(is_stranded(failure) and failure.time > self._terminated[first] for failure in self._failures):
                self._finish(first, "crashed", "the rank was ended by TERM from outside")
        waiting = sorted(self._running)
        if interruption := self._supervisor.interruption(self._check.name, None):
            for slot in waiting:
                self._record(replace(interruption, slot=slot))
        elif self._failures:
            for slot in waiting:
                self._finish(slot, *_CANCELLED)
        elif self._torchrun.exit_code() is not None:
            output = host.read_tail(self._log)
            errors = [line.strip() for line in output.splitlines() if "Error" in line and ": " in line]
            detail = f"torchrun {self._torchrun.how_it_ended()}" + (f": {errors[-1][:400]}" if errors else "")
            for slot in waiting:
                self._finish(slot, "raised", detail, output)
        else:
            stacks = self._supervisor.stacks({slot: self._ranks[slot].pid for slot in waiting if slot in self._ranks})
            late = f"no {'further' if self._stepping else 'first'} step within {self._allowed:g} s"
            for slot in waiting:
                if stacks.get(slot) == "":
                    self._finish(slot, "crashed", "the rank is frozen: it does not even react to a signal")
                else:
                    self._finish(slot, "timeout", late, stacks.get(slot) or host.read_tail(self._log))

    def _finish(self, slot: int, state: State, detail: str, trace: str = "") -> None:
        trace = trace or (host.read_tail(self._log) if state == "crashed" else "")
        rank = self._ranks[slot].rank if slot in self._ranks else None
        self._record(Outcome(check=self._check.name, slot=slot, rank=rank, state=state, detail=detail, trace=trace))

    def _record(self, outcome: Outcome) -> None:
        self._supervisor.journal.write(outcome)
        self._running -= {outcome.slot}
        if outcome.state != "done":
            if not self._failures:
                self._deadline = time.monotonic() + _LAST_WORDS_SECONDS
            self._failures.append(outcome)
