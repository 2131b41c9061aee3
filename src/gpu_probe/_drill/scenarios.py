"""Plans the drill's runs: the site's own settings, at sizes that are enough to show a fault."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._checks import CHECKS
from gpu_probe._checks.compute import packages, pulse, sm
from gpu_probe._checks.fabric.nic_test import NicTest
from gpu_probe._checks.health import host, spec, telemetry
from gpu_probe._checks.rdma import check as rdma
from gpu_probe._checks.rdma import measuring
from gpu_probe._checks.storage import storage
from gpu_probe._checks.training import train
from gpu_probe._checks.training.llm import check as llm
from gpu_probe._drill import h100
from gpu_probe._drill.spec import Fault, Scenario
from gpu_probe._engine import planning
from gpu_probe._model.check import PairCheck
from gpu_probe._model.config import Config, Fabric, Spec, Train, Waiver
from gpu_probe._model.overrides import overlay
from gpu_probe._model.records import CONTROL, Manifest
from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._platform.host import node_name
from gpu_probe._rules import node_groups
from gpu_probe._rules.votes import MIN_PEERS
from gpu_probe._slurm.hostlists import expand_hosts

NODES = ("drill1", "drill2", "drill3", "drill4")
"""A scenario with several nodes runs them all on this machine, under these names."""
COMMAND_CHECK = "drill-command"

_ON_A_NODE = [
    name
    for name, check in CHECKS.items()
    if check.stage == "node" and check.level not in ("standard", "deep") and check not in (host.CHECK, packages.CHECK)
] + sorted(_checks.ON_REQUEST)
_CHECKS: dict[Scenario, list[str]] = {
    "node": _ON_A_NODE,
    "copies": _ON_A_NODE,
    "kernels": [sm.CHECK.name],
    "pulse": [pulse.CHECK.name],
    "storage": [storage.CHECK.name],
    "collectives": ["collectives"],
    "links": [name for name, check in CHECKS.items() if isinstance(check, PairCheck) and not check.has_rule(NicTest)],
    "rdma": [rdma.CHECK.name],
    "training": [name for name, check in CHECKS.items() if check.stage == "train" and check is not llm.CHECK],
    "llm": [llm.CHECK.name],
}
_ANY_REAL_DRIVER = Spec(driver=(">=400",))
_BURN_SECONDS = 2
_MIN_DEADLINE = 10


def site_command(scenario: Scenario, fault: Fault | None) -> dict[str, Any] | None:
    """Returns the drill's own site command. With a fault, it fails or prints another line on the last node only."""
    passes = f'test "$GPU_PROBE_NODE" != {NODES[-1]}' if fault else "true"
    if scenario == "vote":
        return {"command": f"{passes} && echo right || echo wrong", "per": "gpu", "vote": True}
    return {"command": passes} if scenario == "command" else None


class Planner:
    def __init__(self, site: Config, gpus: int) -> None:
        """Checks that the site has turned off stay off, so that the drill tests its config too."""
        site = replace(node_groups.config_of(site, node_name()), groups=())  # The drill gives this node other names.
        self._on = {check.name for check in _checks.select(site)}
        if sm.CHECK.name in self._on:  # Few sites run `deep` by default.
            self._on |= {pulse.CHECK.name} - set(site.skip)
        self._may_have_a_spec = spec.CHECK.name not in site.skip
        self._gpus = gpus
        reset: dict[str, Any] = {"only": (), "skip": (), "require": (), "expected_nodes": None, "duration": None}
        self._site = replace(site, **reset, level="quick", ranks=None, fabric=Fabric(), train=Train(data="synthetic"))

    def plan(self, scenario: Scenario, fault: Fault | None, control_seconds: float = 0) -> Manifest | None:
        """Returns the manifest of a fault's run or of a control, or None if all of the scenario's checks are off."""
        if scenario in ("kernels", "pulse", "vote") and self._site.rehearsal:
            return None
        if scenario == "rdma" and measuring.why_no_floor(self._site):
            return None
        if section := site_command(scenario, fault):
            config = replace(self._site, waivers=(), checks={COMMAND_CHECK: section}, only=(COMMAND_CHECK,))
            return _manifest(config if scenario == "vote" else replace(config, device="cpu", ranks=1), NODES, fault)
        checks = [name for name in _CHECKS[scenario] if name in self._on and name != telemetry.CHECK.name]
        if scenario == "copies" and self._site.rehearsal:
            checks = [name for name in checks if name in h100.checks()]
        if fault and scenario != "copies":  # If the fault's checks are off, the others get their chance.
            checks = [name for name in checks if name in fault.checks] or checks
        if not checks:
            return None
        config, nodes = self._setting(scenario)
        config = replace(config, waivers=tuple(_this_nodes(config.waivers)))
        if fault and fault.checks == (spec.CHECK.name,) and self._may_have_a_spec:
            config, checks = replace(config, spec=_ANY_REAL_DRIVER), [*checks, spec.CHECK.name]
        if fault and scenario == "node" and not config.rehearsal:
            config = replace(config, duration=_BURN_SECONDS)
        if fault and fault.enters == "process":
            config = _with_short_timeouts(config, control_seconds)
        watched = [telemetry.CHECK.name] * (telemetry.CHECK.name in self._on and not config.rehearsal)
        config = _with_only(config, [*checks, *watched * any(CHECKS[name].loads_gpus for name in checks)])
        return _manifest(config, nodes, fault)

    def _setting(self, scenario: Scenario) -> tuple[Config, tuple[str, ...]]:
        site, here = self._site, (node_name(),)
        if scenario == "copies":  # A rehearsal copies an H100's records, to which the site's limits do not apply.
            return Config(level="quick", waivers=site.waivers) if site.rehearsal else site, NODES
        if scenario in ("kernels", "pulse"):
            return overlay(site, {"level": "instant", "checks": {pulse.CHECK.name: {"seconds": _BURN_SECONDS}}}), here
        if scenario == "storage":  # The drill writes only to its own folder, and never to the site's paths.
            light = {storage.CHECK.name: {"timeout_seconds": _MIN_DEADLINE, "wait_seconds": 3 * _MIN_DEADLINE}}
            return replace(site, device="cpu", ranks=1, checks=light), NODES
        if scenario == "links":
            return replace(site, device="cpu", ranks=1), NODES
        if scenario == "rdma":
            return replace(site, ranks=1) if site.rehearsal else site, here
        if scenario == "node":  # A rehearsal's findings name no GPU, so each worker is a node.
            return (replace(site, ranks=1), NODES[:MIN_PEERS]) if site.rehearsal else (site, here)
        if scenario == "llm":  # Ranks that share a GPU talk over sockets, so the model is the smallest.
            smallest = {} if site.rehearsal else {"seconds": 1, "max_width": 512, "max_layers": 2}
            return replace(site, ranks=max(MIN_PEERS, self._gpus), checks={llm.CHECK.name: smallest}), here
        is_timed = self._gpus >= MIN_PEERS
        sizes = {"epochs": 1, "batches_per_epoch": 50 if is_timed else 4, "batch_size": 4 if site.rehearsal else None}
        return overlay(site, {"ranks": max(MIN_PEERS, self._gpus), "train": sizes}), here


def _manifest(config: Config, nodes: Sequence[str], fault: Fault | None) -> Manifest:
    manifest = planning.make_manifest(config, planning.new_attempt_id(), nodes)
    return replace(manifest, drill=fault.name if fault else CONTROL)


def _this_nodes(waivers: Iterable[Waiver]) -> Iterator[Waiver]:
    """Yields the waivers of this node, changed so that they apply under any name that it has in the drill."""
    here = node_name()
    for waiver in waivers:
        if not waiver.nodes or here in as_known_names(expand_hosts(waiver.nodes), [here]):
            yield replace(waiver, nodes=None)


def _with_only(config: Config, checks: Collection[str]) -> Config:
    """Selects exactly `checks`. That takes `skip`, because `train` means its whole stage and telemetry is implied."""
    implied = [telemetry.CHECK.name, *(_CHECKS["training"] if train.CHECK.name in checks else ())]
    return replace(config, only=tuple(checks), skip=tuple(name for name in implied if name not in checks))


def _with_short_timeouts(config: Config, control_seconds: float) -> Config:
    """Shortens the timeouts, which take minutes. They follow the control's time, so that a slow machine meets them."""
    whole, half, quarter = (max(_MIN_DEADLINE, round(control_seconds / part)) for part in (1, 2, 4))
    timeouts = replace(config.timeouts, check=whole, step=quarter)
    return replace(config, timeouts=timeouts, fabric=Fabric(distributed_timeout_minutes=half / 60))
