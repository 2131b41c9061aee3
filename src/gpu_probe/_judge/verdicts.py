"""Derives the verdicts and each node's state from the findings."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

from msgspec.structs import replace

from gpu_probe._judge import catalogue, waivers
from gpu_probe._model.codes import TEST_AGAIN, Code
from gpu_probe._model.config import Config
from gpu_probe._model.records import Finding, Stage
from gpu_probe._model.report import Report, Verdict, verdict_of
from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._rules.outcomes import SECONDARY_FAILURE, failed_nodes
from gpu_probe._slurm.hostlists import expand_hosts

NodeState = Literal["bad", "awaiting-repair", "suspect", "incomplete", "warn", "pass"]
NODE_STATES: tuple[NodeState, ...] = get_args(NodeState)
"""The states are ordered from worst to best."""

LEFT_OUT = Code("run.left-out", "Left out, because the node did not pass an earlier stage.", gap="owed")
STILL_RUNNING = Code(
    "run.still-running",
    "The run was still going when this report was made.",
    "When the job has ended, `gpu-probe report` judges all that it measured.",
    is_of_the_job=True,
)
_STILL_OWED = Code("run.still-owed", "This part of the node's test has not been done yet.", TEST_AGAIN)

_NODE_NOT_TESTED = Code(
    "run.node-not-tested",
    "Not tested, but in expected_nodes.",
    "If this is a retest, give `gpu-probe report` the first run and then this one. Otherwise test the node too.",
    is_of_the_job=True,
)
AWAITING_REPAIR = Code(
    "run.awaiting-repair",
    "The node is out of service in Slurm.",
    "Repair the node. Then test it and put it back with `gpu-probe retest RUN_DIR --resume`.",
    is_of_the_job=True,
)


def is_unfinished(finding: Finding) -> bool:
    """Returns whether the finding is a skip for a test that is still required, and not one that does not apply."""
    return finding.status == "skip" and catalogue.code_of(finding).gap == "owed"


def concluded(report: Report, findings: Sequence[Finding]) -> Report:
    """Returns the report with these findings, and with the verdicts that follow from them."""
    by_stage: dict[Stage | None, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_stage[finding.stage].append(finding)

    def verdict(stage_findings: Sequence[Finding]) -> Verdict:
        all_left_out = all(finding.code == LEFT_OUT.name for finding in stage_findings)
        return "incomplete" if all_left_out else verdict_of(stage_findings)

    return replace(
        report,
        verdict=verdict_of(findings),
        stages={stage: verdict(by_stage[stage]) for stage in report.stages},
        gpus=sum(len({gpu.uuid for gpu in machine.gpus}) for machine in report.machines),
        waivers=waivers.counted(report.waivers, findings, report.nodes),
        findings=tuple(findings),
    )


def for_acceptance(report: Report, config: Config) -> Report:
    """Adds errors for unfinished tests that no failure explains, and for expected nodes that the run lacks."""
    findings, first_stage = list(report.findings), next(iter(report.stages))
    if owed := [at for at, finding in enumerate(findings) if is_unfinished(finding)]:
        failed = failed_nodes(findings)
        for at in owed:
            skip = findings[at]
            if not (skip.node in failed if skip.code == LEFT_OUT.name else failed):
                message = _STILL_OWED.meaning if skip.code in (LEFT_OUT.name, SECONDARY_FAILURE.name) else skip.message
                code, action = _STILL_OWED.name, skip.action or _STILL_OWED.action
                findings[at] = replace(skip, status="error", code=code, message=message, action=action)
    tested, expected = set(report.nodes), expand_hosts(config.expected_nodes) if config.expected_nodes else ()
    absent = [node for node in as_known_names(expected, tested) if node not in tested]
    findings += (_NODE_NOT_TESTED("error", check="run", stage=first_stage, node=n) for n in absent)
    return concluded(replace(report, nodes=(*report.nodes, *absent)), findings) if owed or absent else report


def with_drained(report: Report, config: Config, reasons: Mapping[str, str]) -> Report:
    """Lists the nodes that Slurm has out of service, unless they have failed the run or been retested since."""
    if not reasons:
        return report
    settled = {*nodes_that_are(report, "bad"), *(node for retest in report.retests for node in retest.nodes)}
    named = zip(as_known_names(reasons, report.nodes), reasons.values(), strict=True)
    waiting = {
        node: AWAITING_REPAIR("warn", f"Awaiting repair. Slurm's reason: {reason}", check="run", node=node)
        for node, reason in named
        if node not in settled
    }
    nodes, findings = tuple(dict.fromkeys((*report.nodes, *waiting))), list(report.findings)
    for at, finding in enumerate(findings):
        if finding.code == _NODE_NOT_TESTED.name and finding.node in waiting:  # An expected node stays an error.
            findings[at] = replace(waiting.pop(finding.node), status="error", stage=finding.stage)
    findings += waivers.applied(config, list(waiting.values()), waivers.today(), nodes)
    return concluded(replace(report, nodes=nodes), findings)


def node_states(report: Report) -> dict[str, NodeState]:
    states: dict[str, NodeState] = dict.fromkeys(report.nodes, "pass")
    for finding in (finding for finding in report.findings if finding.status != "pass"):
        if finding.code == AWAITING_REPAIR.name:
            state: NodeState = "awaiting-repair"
        elif finding.suspects and finding.status in ("fail", "error"):
            state = "suspect"
        elif finding.status == "error" or is_unfinished(finding):
            state = "incomplete"
        elif finding.is_alarm:
            state = "bad" if finding.status == "fail" else "warn"
        else:
            continue
        # An error of the whole run makes every node incomplete.
        for node in finding.named or (report.nodes if state == "incomplete" else ()):
            if node in states:
                states[node] = min(states[node], state, key=NODE_STATES.index)
    return states


def nodes_that_are(report: Report, *wanted: NodeState) -> list[str]:
    return [node for node, state in node_states(report).items() if state in wanted]


def passing_states(report: Report) -> tuple[NodeState, ...]:
    """Returns the states with which a node has passed this run. Under `strict`, a warning is not one of them."""
    return ("pass",) if report.strict else ("pass", "warn")
