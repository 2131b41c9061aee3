"""From findings to the verdicts, and to where each node stands."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, get_args

from msgspec.structs import replace

from gpu_probe._judge import catalogue, waivers
from gpu_probe._model.codes import TEST_AGAIN, Code
from gpu_probe._model.config import Config
from gpu_probe._model.records import Finding, Stage
from gpu_probe._model.report import Report, Verdict, verdict_of
from gpu_probe._parsers.host_names import in_terms_of
from gpu_probe._rules.outcomes import SECONDARY_FAILURE, failed_nodes
from gpu_probe._slurm.hostlists import expand_hosts

NodeState = Literal["bad", "suspect", "incomplete", "warn", "pass"]
NODE_STATES: tuple[NodeState, ...] = get_args(NodeState)
"""The worst first."""

LEFT_OUT = Code("run.left-out", "Left out, as it did not pass an earlier stage.", gap="owed")
STILL_RUNNING = Code(
    "run.still-running",
    "The report was written before the run's last stage.",
    "If the job has ended, `gpu-probe report` judges all that it measured.",
)
_STILL_OWED = Code("run.still-owed", "This part of its test is still owed.", TEST_AGAIN)

_NODE_NOT_TESTED = Code(
    "run.node-not-tested",
    "Not tested, but in expected_nodes.",
    "Test it, and give `gpu-probe report` that run folder too.",
)


def is_unfinished(finding: Finding) -> bool:
    """A skip that stands for work still owed, and not for something that does not apply."""
    return finding.status == "skip" and catalogue.code_of(finding).gap == "owed"


def concluded(report: Report, findings: Sequence[Finding]) -> Report:
    """With these findings, and the verdicts that follow from them."""
    by_stage: dict[Stage | None, list[Finding]] = defaultdict(list)
    for finding in findings:
        by_stage[finding.stage].append(finding)

    def verdict(found: Sequence[Finding]) -> Verdict:
        nobody_came_through = all(finding.code == LEFT_OUT.name for finding in found)
        return "incomplete" if nobody_came_through else verdict_of(found)

    return replace(
        report,
        verdict=verdict_of(findings),
        stages={stage: verdict(by_stage[stage]) for stage in report.stages},
        gpus=sum(len({gpu.uuid for gpu in machine.gpus}) for machine in report.machines),
        waivers=waivers.counted(report.waivers, findings, report.nodes),
        findings=tuple(findings),
    )


def for_acceptance(report: Report, config: Config) -> Report:
    """Work that is owed counts once nothing else explains it, as do nodes that the site expects and the run lacks."""
    findings, first_stage = list(report.findings), next(iter(report.stages))
    if owed := [at for at, finding in enumerate(findings) if is_unfinished(finding)]:
        culprits = failed_nodes(findings)
        for at in owed:
            skip = findings[at]
            if not (skip.node in culprits if skip.code == LEFT_OUT.name else culprits):
                message = _STILL_OWED.meaning if skip.code in (LEFT_OUT.name, SECONDARY_FAILURE.name) else skip.message
                code, action = _STILL_OWED.name, skip.action or _STILL_OWED.action
                findings[at] = replace(skip, status="error", code=code, message=message, action=action)
    tested, expected = set(report.nodes), expand_hosts(config.expected_nodes) if config.expected_nodes else ()
    absent = [node for node in in_terms_of(expected, tested) if node not in tested]
    findings += (_NODE_NOT_TESTED("error", check="run", stage=first_stage, node=n) for n in absent)
    return concluded(replace(report, nodes=(*report.nodes, *absent)), findings) if owed or absent else report


def node_states(report: Report) -> dict[str, NodeState]:
    found: dict[str, NodeState] = dict.fromkeys(report.nodes, "pass")
    for finding in (finding for finding in report.findings if finding.status != "pass"):
        if finding.suspects and finding.status in ("fail", "error"):
            standing: NodeState = "suspect"
        elif finding.status == "error" or is_unfinished(finding):
            standing = "incomplete"
        elif finding.is_alarm:
            standing = "bad" if finding.status == "fail" else "warn"
        else:
            continue
        # An error of the whole run leaves every node unproven.
        for node in finding.named or (report.nodes if standing == "incomplete" else ()):
            if node in found:
                found[node] = min(found[node], standing, key=NODE_STATES.index)
    return found


def nodes_that_are(report: Report, *wanted: NodeState) -> list[str]:
    return [node for node, standing in node_states(report).items() if standing in wanted]
