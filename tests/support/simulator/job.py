"""Runs a batch job of the shipped image on a simulated cluster.

The product chooses the checks, the nodes of each stage, the second measurements and the pairs. Its journal writes the
records, and its judge reads them back. This file stands in for the processes of the engine.
"""

import functools
import itertools
import math

import msgspec

from gpu_probe import _checks, _judge
from gpu_probe._checks.fabric import groups, scheduler
from gpu_probe._engine import planning
from gpu_probe._engine.stages.node import ON_SLICES
from gpu_probe._judge import verdicts
from gpu_probe._judge.node_summary import SummarizedRun, Summarizer
from gpu_probe._model.check import GpuCheck, GroupCheck, Monitor
from gpu_probe._model.config import Config
from gpu_probe._model.overrides import overlay
from gpu_probe._model.records import Began, Devices, NodeReady, Outcome, Reading, RoundDone
from gpu_probe._rules import speeds
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._store.journal import Journal
from gpu_probe._store.run_folder import RunFolder
from simulator import fabric_readings, node_readings, rdma_readings, storage_readings, training_readings

_DONE = Outcome(check="", state="done")
_STALLED = Outcome(check="", state="timeout", detail="no progress for 60 s")
_LEFT_OUT = Outcome(check="", state="skipped", cause="node-left-out")
_NO_RDMA = Outcome(check="", state="skipped", detail="there is no port for perftest")
_NEEDS_TWO = Outcome(check="", state="skipped", detail="it needs two nodes")


class Job:
    """With `max_rounds`, the job is judged as it stands after so many rounds of pairs."""

    def __init__(self, cluster, folder, max_rounds=math.inf, **settings):
        self.cluster, self.rounds, self._max_rounds = cluster, [], max_rounds
        storage_readings.configure(cluster)
        config = overlay(Config(), cluster.settings, settings)
        granted = {node.name: node_readings.granted_count(node) for node in cluster.nodes}
        self.manifest = planning.make_manifest(config, "simulated", list(granted), granted_gpus=granted, in_image=True)
        self.attempt = RunFolder(folder).publish(self.manifest)
        run = SummarizedRun(self.manifest, functools.cache(self._summaries))
        for stage in self.manifest.stages:
            survivors = set(_judge.survivors(run, stage))
            tasks = {node.name: _Task(self, stage, node) for node in cluster.nodes if node.name in survivors}
            if tasks:
                {"node": self._node_stage, "fabric": self._fabric_stage, "train": self._training}[stage](tasks)
            for task in tasks.values():
                task.end()
        self.report = verdicts.for_acceptance(_judge.judge(run), config)
        self.states = verdicts.node_states(self.report)
        self.alarms = [finding for finding in self.report.findings if finding.is_alarm]

    def _summaries(self, stage):
        summarizer, files = Summarizer(self.manifest, stage), self.attempt.record_files()
        stored = ((node, files[stage, node]) for node in self.manifest.nodes if (stage, node) in files)
        return {node: summarizer.summarize(node, self.attempt.read(stage, node, paths)) for node, paths in stored}

    def _node_stage(self, tasks):
        for task in tasks.values():
            for check in task.checks:
                if task.node.slices and check.loads_gpus and not check.runs_on_slices:
                    task.leave_out(check, ON_SLICES)
                elif isinstance(check, GpuCheck):
                    self._on_each_gpu(task, check, again=False)
                    if speeds.needs_remeasuring(self.manifest, check, task.records()):
                        self._on_each_gpu(task, check, again=True)
                else:
                    task.store(check.name, node_readings.of_node(self.cluster, task.node, check.name))
            task.end()

    def _on_each_gpu(self, task, check, again):
        for local_rank, device in enumerate(task.devices):
            if "hangs" in device.gpu.defects:
                task.store(check.name, [], _STALLED, local_rank=local_rank)
            else:
                readings = node_readings.of_gpu(self.cluster, task.node, device, check.name, again)
                task.store(check.name, readings, local_rank=local_rank)

    def _fabric_stage(self, tasks):
        for task in tasks.values():
            self._within_node(task, has_peers=len(tasks) > 1)
        plan, gone = (self.manifest, _checks.planned(self.manifest, "fabric"), self.manifest.config), set()
        while sum(past.purpose != "all" for past in self.rounds) < self._max_rounds:
            records = [task.records() for task in tasks.values()]
            if not (current := scheduler.next_round(*plan, records, self.rounds, gone, True)).purpose:
                break
            self.rounds.append(current)
            for rendezvous in current.groups:
                members = [tasks[name] for name in rendezvous.nodes]
                if current.purpose == "all":
                    self._all_together(current, members)
                else:
                    self._pair(current, members, rendezvous.also)
                gone |= {task.node.name for task in members if task.has_ended}
        for task in tasks.values():
            task.has_ended = "falls-silent" in task.node.defects
            for check in (check for check in task.checks if check.is_multi_node and not task.has_ended):
                is_skipped = check.name == "rdma" and rdma_readings.why_not(self.cluster)
                task.leave_out(check, _NO_RDMA if is_skipped else task.why_not or _DONE)

    def _within_node(self, task, has_peers):
        cluster, node = self.cluster, task.node
        task.why_not = ON_SLICES if node.slices else None
        for check in (check for check in task.checks if not check.is_multi_node):
            if task.why_not:
                task.leave_out(check, task.why_not)
            elif check.gpu_sets:
                task.store(check.name, fabric_readings.peer_copies(cluster, node))
            else:
                for local_rank in range(len(task.devices)):
                    readings = fabric_readings.within_node(cluster, node, check.name, local_rank)
                    task.store(check.name, readings, local_rank=local_rank)
        if has_peers and groups.has_wrong_collectives(task.records()):
            task.why_not = _LEFT_OUT
        ready = {"fit": not task.why_not, "timed": True, "adapters": fabric_readings.nics(node)}
        ready["hardware"] = f"{node.machine}, {task.devices[0].card['model']}, {len(task.devices)} ranks"
        ready["switch"] = f"leaf{node.leaf}" if cluster.has_topology else None
        ready["nvlink_domain"] = None if node.rack is None else f"rack{node.rack}"
        ready["skips"] = ["rdma"] * bool(rdma_readings.why_not(cluster))
        task.journal.write(msgspec.convert(ready, NodeReady))

    def _pair(self, current, ends, also):
        nodes, by_check = [task.node for task in ends], {}
        for check in (current.check, *also):
            if check == "rdma":
                by_check[check] = rdma_readings.between(self.cluster, nodes)
            else:
                by_check[check] = fabric_readings.between_two(self.cluster, *nodes, current.purpose == "nvlink")
            if not all(has_finished for _, has_finished in by_check[check][0]):
                break
        for end, task in enumerate(ends):
            if "falls-silent" in task.node.defects:
                task.has_ended = True
                continue
            for check, results in by_check.items():
                for rail, (readings, has_finished) in enumerate(results[end]):
                    outcome = _DONE if has_finished else _STALLED
                    task.store(check, readings, outcome, local_rank=rail, round=current.number)
            partner = nodes[1 - end].name if nodes[1:] else None
            task.finish(current, nodes=len(nodes), partner=partner, check=current.check, also=tuple(by_check)[1:])

    def _all_together(self, current, members):
        speed = fabric_readings.ring(self.cluster, [task.node for task in members])
        firsts = [0, *itertools.accumulate(len(task.devices) for task in members)]
        for task, first in zip(members, firsts, strict=False):
            checks = [check.name for check in task.checks if check.is_multi_node and isinstance(check, GroupCheck)]
            for check, local_rank in itertools.product(checks if speed else checks[:1], range(len(task.devices))):
                place = {"local_rank": local_rank, "round": current.number}
                if not speed or (check == "all-nodes" and not members[1:]):
                    task.store(check, [], _NEEDS_TWO if speed else _STALLED, **place)
                else:
                    task.store(check, fabric_readings.across_all(check, first + local_rank, firsts[-1], speed), **place)
            task.finish(current, nodes=len(members), first_rank=first)

    def _training(self, tasks):
        nodes, firsts = list(tasks), [0, *itertools.accumulate(len(task.devices) for task in tasks.values())]
        of_llm = training_readings.of_llm(self.cluster, [t.devices for t in tasks.values() if not t.node.slices])
        for task, first in zip(tasks.values(), firsts, strict=False):
            for check in task.checks:
                if task.node.slices:
                    task.leave_out(check, ON_SLICES)
                    continue
                for at, device in enumerate(task.devices):
                    if check.name == "llm":
                        readings = next(of_llm)
                    else:
                        readings = training_readings.of_rank(self.cluster, device, check.name, at, nodes, firsts[-1])
                    task.store(check.name, readings, local_rank=at, rank=first + at)
            task.end()


class _Task:
    """One node in one stage."""

    def __init__(self, job, stage, node):
        self.node, self.devices, self.journal = (
            node,
            node_readings.devices(node),
            Journal(job.attempt, stage, node.name),
        )
        self._planned = _checks.planned(job.manifest, stage)
        self.checks = [c for c in self._planned if c is not _checks.FIRST_CHECK and not isinstance(c, Monitor)]
        self.has_ended, self.why_not = False, None
        self.journal.write(Began(hostname=node.name, version="0", cpus=96, variables=job.cluster.variables))
        self.store("inventory", [node_readings.inventory(node)])
        gpus = [device.identity for device in self.devices]
        self.journal.write(msgspec.convert({"gpus": gpus, "slots": len(gpus)}, Devices))
        if not gpus:
            self.checks = []

    def records(self):
        return NodeRecords(self.node.name, self.journal.records, self._planned)

    def store(self, check, readings, outcome=_DONE, **place):
        for data in readings:
            self.journal.write(Reading.of(data, check=check, **place))
        self.journal.write(msgspec.structs.replace(outcome, check=check, **place))

    def leave_out(self, check, outcome):
        for local_rank in range(len(self.devices)) if check.runs_on_each_gpu else [None]:
            self.store(check.name, [], outcome, local_rank=local_rank)

    def finish(self, current, **fields):
        self.journal.write(RoundDone(round=current.number, purpose=current.purpose, fit=True, **fields))

    def end(self):
        if not self.has_ended:
            for monitor in (check for check in self._planned if isinstance(check, Monitor) and self.checks):
                self.store(monitor.name, node_readings.telemetry(self.node, self.checks[-1].name))
            self.journal.end()
        self.has_ended = True
        self.journal.records.clear()
