"""A clock and a transport for the engine that start no process and never wait.

A test gives a `script(task)` that plays every worker. The script returns or yields the worker's steps:
a number is seconds of work, `READING` or a dict sends a reading, an `Outcome` ends the check, and the constants
below end it badly. A script that runs out ends the check as `done`.
"""

import contextlib
import itertools
import math
from collections import deque
from pathlib import Path

from msgspec.structs import replace

from gpu_probe._engine import fork_server, planning
from gpu_probe._engine.channel import Hello, Listening
from gpu_probe._engine.supervisor import supervise
from gpu_probe._model.config import Config
from gpu_probe._model.overrides import overlay
from gpu_probe._model.records import NodeList, Outcome, Reading
from gpu_probe._platform import host
from gpu_probe._store.run_folder import RunFolder

READING = {"value": 1}
HANG, FREEZE, EXIT = "hangs, but gives its stack", "does not react to a signal", "exits"
STUCK = "hangs, and survives SIGKILL"
STACK = 'File "work.py", line 7 in work'
_LONGEST_TEST_SECONDS = 10**5


def progress_for_ever(seconds):
    return itertools.cycle([seconds, READING])


class FakeClock:
    def __init__(self):
        self.now, self._calls = 0.0, []

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        assert self.now < _LONGEST_TEST_SECONDS, "no deadline ended the wait"
        due, self._calls = [c for c in self._calls if c[0] <= self.now], [c for c in self._calls if c[0] > self.now]
        for _, function in due:
            function()

    def call_at(self, time, function):
        self._calls.append((time, function))


class FakeProcess:
    """Stands for a process, and also for the supervisor's end of its channel."""

    def __init__(self, transport):
        self._clock, self._script = transport.clock, transport.script
        self.pid = len(transport.processes) + 1
        transport.processes[self.pid] = self
        self.requests, self.state, self.is_terminated, self.rank = [], None, False, None
        self.adopted = []
        self._queued, self._steps, self._outbox, self._busy_until = deque(), None, [], 0.0

    def send(self, request):
        self.requests.append(request)
        self._queued.append(request)

    def say(self, message):
        self._outbox.append(message)

    def is_readable(self):
        while not self.state and not self._outbox and self._busy_until <= self._clock.now and self._queued:
            self._take_step(self._queued[0].task)
        return bool(self._outbox) or self.state == EXIT

    def _take_step(self, task):
        self._steps = self._steps or iter(self._script(task))
        step = next(self._steps, Outcome(check="", state="done"))
        whose = {"check": task.check, "local_rank": task.local_rank, "rank": self.rank}
        if isinstance(step, Outcome):
            self.say(replace(step, **whose))
            self._queued.popleft()
            self._steps = None
        elif isinstance(step, str):
            self.state = step
        elif isinstance(step, int | float):
            self._busy_until = self._clock.now + step
        else:
            self.say(Reading.of(step, **whose))

    def receive(self):
        messages, self._outbox = self._outbox, []
        return messages or None

    def close(self):
        self._queued.clear()

    def adopt(self, pid):
        self.adopted.append(pid)

    def exit_code(self):
        return -9 if self.state == EXIT else None

    def how_it_ended(self):
        return "was killed by signal 9"

    def output_tail(self, size=0):
        return "the end of the output"

    def environments(self):
        return []


class FakeListener(contextlib.nullcontext):
    def __init__(self, ranks):
        super().__init__()
        self.waiting = ranks

    def is_readable(self):
        return bool(self.waiting)


class FakeTransport:
    def __init__(self, script):
        self.script, self.clock, self.processes = script, FakeClock(), {}
        self.opens_store = True

    def running(self, check):
        """Returns the processes that were sent this check, in the order in which they were started."""
        return [p for p in self.processes.values() if any(request.task.check == check for request in p.requests)]

    def spawn(self, module, arguments, env, output):
        process = FakeProcess(self)
        return process, process

    def fork(self, server, role):
        process = FakeProcess(self)
        process.say(Hello(role, role, process.pid))
        if role == fork_server.STORE and self.opens_store:
            process.say(Listening(1234))
        return process

    def start(self, command, env, output):
        return FakeProcess(self)

    def listen(self, address, backlog):
        """All of torchrun's ranks connect at once."""
        ranks = [FakeProcess(self) for _ in range(backlog)]
        for number, rank in enumerate(ranks):
            rank.rank = number
            rank.say(Hello(number, number, rank.pid))
        return FakeListener(ranks)

    def accept(self, listener):
        return listener.waiting.pop(0)

    def adopt(self, pid):
        return self.processes[pid]

    def poll(self, sources, seconds):
        if not (ready := [source for source in sources if source.is_readable()]):
            self.clock.sleep(math.ceil(seconds))  # Whole seconds keep the tests' times exact.
        return ready

    def request_stack(self, pid):
        if (process := self.processes[pid]).state != FREEZE:
            Path(process.requests[-1].stack_file).write_text(STACK)

    def terminate(self, trees):
        for process in trees:
            process.is_terminated = True
        return {process for process in trees if process.state == STUCK}


def stage_plan(stage, nodes=None, drill=None, **settings):
    """Plans a rehearsal of one stage in the working folder."""
    config, nodes = overlay(Config(), {"device": "cpu", **settings}), tuple(nodes or [host.node_name()])
    manifest = replace(planning.make_manifest(config, "fake", nodes, [stage]), drill=drill)
    return planning.StagePlan(
        RunFolder(Path("run")).publish(manifest), stage, NodeList(nodes=nodes, config=config), config
    )


def supervising(script, stage="node", **settings):
    transport = FakeTransport(script)
    return supervise(stage_plan(stage, **settings), transport, transport.clock)


def outcomes(supervisor):
    return [record for record in supervisor.journal.records if isinstance(record, Outcome)]


def states(supervisor, check=None):
    """Returns how the check ended, by local rank."""
    return {outcome.local_rank: outcome.state for outcome in outcomes(supervisor) if check in (None, outcome.check)}


def check_of(kind, **fields):
    """Makes a check for the fake workers, which never call `measure`."""
    return kind(name="fake", proves="Nothing.", reading=dict, measure=list, judge=lambda evidence: [], **fields)
