"""Judges saved lists of a node's links: the ports of `ibstat`, and the NVLinks of `nvidia-smi nvlink --status`."""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_probe._checks.health import network, nvlink, port_peers
from gpu_probe._checks.health.ports import Ports
from gpu_probe._model.codes import Code
from gpu_probe._model.config import Config
from gpu_probe._model.gpu_state import NvLinks
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.task import Evidence
from gpu_probe._parsers.ibstat import Ibstat
from gpu_probe._parsers.nvidia_smi.nvlink_status import NvLinkStatus
from gpu_probe._platform.sysfs import Port
from gpu_probe._rules import tables

_LINKS_MISSING = Code(
    "explain.links-missing", "A list of ports or NVLinks has lost some of its lines.", "Save the whole output."
)
_STATES = {"INITIALIZING": "INIT"}


def of_ibstat(output: Ibstat, config: Config) -> Iterator[Finding]:
    """The output does not show the number of GPUs, which tells how many ports are needed. So it takes a full board."""
    gpus = tuple(map(Gpu, range(config.gpus_per_node or tables.GPUS_PER_BOARD)))
    evidence = Evidence([Ports([_port(name, fields) for name, fields in output.ports.items()])], config, gpus)
    findings = [*network.judge(evidence), *port_peers.compare({"": evidence})] if output.ports else []
    named = {part for finding in findings if finding.is_alarm for part in finding.parts}
    for finding in (finding for finding in findings if output.is_whole or finding.status != "pass"):
        # There are no peers to show that a port which is down is unused.
        is_in_doubt = finding.code == network.PORTS_UNUSED.name and not named.issuperset(finding.parts)
        yield replace(finding, check=network.CHECK.name, node=None, status="warn" if is_in_doubt else finding.status)
    if not output.is_whole:
        yield _LINKS_MISSING("error", "The output of ibstat is incomplete.", check=network.CHECK.name)


def _port(name: str, fields: dict[str, str]) -> Port:
    state, rate = fields["State"].upper(), re.match(r"\d{1,5}(?:\.\d)?\b", fields.get("Rate", ""))
    return Port(
        name=name,
        kind="RoCE" if fields["Link layer"] == "Ethernet" else fields["Link layer"],
        adapter=fields.get("CA type"),
        state=_STATES.get(state, state),
        physical_state=fields.get("Physical state"),
        gbps=float(rate[0]) if rate else None,
    )


def of_nvlink_status(output: NvLinkStatus, config: Config) -> Iterator[Finding]:
    """A link that is not listed is not known to be down, so a GPU that lacks lines is not judged."""
    most = max(map(_listed, output.gpus), default=0)
    whole = []
    for links in output.gpus:
        if links.up is None or 0 < _listed(links) < max(most, tables.model(links.gpu.name).nvlinks or 0):
            yield _LINKS_MISSING("error", "Some of the GPU's NVLinks are not listed.", check="nvlink", gpu=links.gpu)
        else:
            whole.append(links)
    yield from (replace(finding, check=nvlink.CHECK.name) for finding in nvlink.judge(Evidence(whole, config, ())))


def _listed(links: NvLinks) -> int:
    return len(links.up or ()) + len(links.down)
