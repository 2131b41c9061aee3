"""Renders the report as one self-contained page with no script, which can be sent to a vendor as evidence."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import jinja2
from msgspec.structs import replace

from gpu_probe import __version__
from gpu_probe._judge.verdicts import NODE_STATES, node_states
from gpu_probe._model import config_text
from gpu_probe._model.errors import UsageError
from gpu_probe._model.records import BASELINE
from gpu_probe._model.report import Report, speeds_by_kind
from gpu_probe._report import charts, criteria, figures, repeat, tables, words
from gpu_probe._report.problems import problems, to_exclude, without_plain_passes
from gpu_probe._store.run_folder import Attempt, RunFolder

if TYPE_CHECKING:
    from gpu_probe._report.bundle.case import Case

_MAX_PROBLEMS, _MAX_ROWS = 100, 2000


class _Lines(str):
    """Text whose line breaks gpu-probe wrote itself, so that the template keeps them."""


@functools.cache
def template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: words.printable(value) if type(value) is str else value,
    )
    return environment.get_template("page.html.jinja")


def render(report: Report) -> str:
    folders = (report.run_folder, *(retest.run_folder for retest in report.retests))
    attempts = [RunFolder(Path(folder)).current() for folder in folders]
    if attempts[0].manifest.attempt != report.attempt:
        raise UsageError(f"another run has started in {report.run_folder}")
    return _page(report, attempts, report, repeat.commands(attempts[0].manifest, report.settings), None)


def render_case(own: Report, case: "Case", whole: Report, attempts: Sequence[Attempt]) -> str:
    """Renders one node's report for a vendor. Of the `whole` run, it shows only how the speeds are distributed."""
    return _page(replace(own, links=()), attempts, whole, case.commands, case)


def _page(report: Report, attempts: Sequence[Attempt], whole: Report, commands: str, case: "Case | None") -> str:
    brief, speeds = without_plain_passes(report), speeds_by_kind(whole)
    distributions = tables.distributions(speeds, case.node if case else None)
    all_problems, (bad, suspects) = problems(brief.findings), to_exclude(brief)
    counts = Counter(node_states(brief).values())
    return template().render(
        report=brief,
        words=words,
        frame=charts,
        signs=tables.CELLS,
        counts={state: counts[state] for state in NODE_STATES if counts[state]},
        problems=all_problems[:_MAX_PROBLEMS],
        more_problems=len(all_problems[_MAX_PROBLEMS:]),
        rows_each=_MAX_ROWS // max(1, len(all_problems[:_MAX_PROBLEMS])),
        exclude=words.for_a_shell(bad + suspects) if (bad or suspects) and not case else "",
        doubted=words.folded(suspects),
        waived=[finding for finding in brief.findings if finding.waived],
        baseline=[f for f in brief.findings if f.check == BASELINE and f.status == "pass"],
        heat_map=tables.heat_map(report),
        distributions=sorted(distributions, key=lambda distribution: not distribution.outliers),
        link_matrices=list(tables.link_matrices(report)),
        figures=figures.gather(brief, attempts),
        not_checked=list(_not_checked(brief))[:_MAX_PROBLEMS],
        builds=list(_builds(report))[:_MAX_PROBLEMS],
        serials={uuid: serial for machine in report.machines for uuid, serial in machine.serials.items()},
        every_gpu=_Lines("\n".join(map(words.printable, _every_gpu(report)))),
        commands=_Lines(commands),
        case=case,
        criteria={} if case else criteria.sections(report, brief, speeds),
        settings=_Lines("\n".join(config_text.lines(report.settings))),
        versions=(attempts[0].manifest.version, __version__),
    )


def _not_checked(report: Report) -> Iterator[tuple[str, str, str]]:
    """Yields the checks, the nodes and the reason for each thing that was not checked."""
    by_reason = defaultdict(list)
    for finding in report.findings:
        if finding.status == "skip" and not finding.waived:
            why = f"{finding.speed}: measured, but not judged." if finding.speed else finding.message
            by_reason[f"{why} {finding.action}"].append(finding)
    for why, group in by_reason.items():
        nodes = {finding.node for finding in group if finding.node}
        where = words.in_short(nodes) if 0 < len(nodes) < len(report.nodes) else "all"
        yield ", ".join(dict.fromkeys(finding.check for finding in group)), where, why


def _builds(report: Report) -> Iterator[tuple[str, str]]:
    """Returns the host list and the description of each combination of hardware and versions."""
    by_build = defaultdict(list)
    for machine in report.machines:
        gpus = (f"{count} x {name}" for name, count in Counter(gpu.name for gpu in machine.gpus).items())
        versions = (f"{name} {version}" for name, version in machine.versions.items())
        by_build["; ".join(filter(None, (machine.model, *gpus, *versions)))].append(machine.node)
    return ((words.folded(nodes), build) for build, nodes in by_build.items() if build)


def _every_gpu(report: Report) -> Iterator[str]:
    for machine in report.machines:
        for gpu in machine.gpus:
            serial = machine.serials.get(gpu.uuid or "", "not shown")
            yield f"{machine.node}  {gpu.label}  {gpu.pci_address}  {gpu.uuid}  {serial}"
