"""Checks each GPU's PCIe width and replays. Telemetry judges the generation, because an idle GPU lowers it."""

from collections.abc import Iterable, Iterator, Sequence

from gpu_probe._checks.health import site_limits, state
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.gpu_state import Pcie
from gpu_probe._model.records import Finding, Status
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings
from gpu_probe._rules import tables
from gpu_probe._rules.votes import majority

_MAX_REPLAYS_PER_MINUTE = 8
_MAX_REPLAYS = _MAX_REPLAYS_PER_MINUTE * 60 * 24
_LOADED_PERCENT = 50
_MIN_LOADED_SAMPLES = 3  # The link takes a moment to speed up, and utilisation lingers after the work.
_RESEAT = "Have the GPU and its riser or cable reseated, and check the slot's settings in the BIOS."

_REPLAYS_HIGH = Code("pcie.replays-high", "The PCIe link had many replays (resent packets).", _RESEAT)
_LANES_LOST = Code("pcie.lanes-lost", "The PCIe link lost lanes.", _RESEAT)
_GENERATION_NOT_JUDGED = Code(
    "pcie.generation-not-judged", "The load was too light or too short to judge the PCIe generation."
)
_GENERATION_LOW = Code("pcie.generation-low", "The PCIe link ran at a low generation under load.", _RESEAT)
_OK = Code("pcie.ok", "The PCIe link has all its lanes, and few replays.")
_WIDTH_LOW = Code("pcie.width-low", "The PCIe link is too narrow.", _RESEAT, reached_in=_OK)
_NOT_SHOWN = Code("pcie.not-shown", "The PCIe width is not shown.", gap="not-applicable", is_unavailable=True)


def measure(task: Task) -> Iterator[Pcie]:
    return map(gpu_readings.pcie, task.need_gpus())


def judge(evidence: Evidence[Pcie]) -> Iterator[Finding]:
    return state.judge_gpus(evidence.readings, lambda link: _problems(link, evidence), _summary)


def changes(before: Pcie, after: Pcie, seconds: float) -> Iterator[Finding]:
    replays = state.growth(before.replays, after.replays)
    if replays > (allowed := state.allowance(_MAX_REPLAYS_PER_MINUTE, seconds)):
        finding = _REPLAYS_HIGH("warn")
        yield with_limit(finding, replays, "replays", allowed, "DCGM's 8 a minute")
    if before.width and after.width and after.width < before.width and not _on_grace(after):
        finding = _LANES_LOST("fail")
        yield with_limit(finding, after.width, "lanes", before.width, "its width before")


def under_load(link: Pcie, generations: Sequence[int | None], busy: Iterable[float | None]) -> Iterator[Finding]:
    """Judges the PCIe generation under load. `generations` and `busy` (utilisation) have one value per sample."""
    if not link.max_generation or _on_grace(link) or set(generations) == {link.max_generation}:
        return
    samples = zip(generations, busy, strict=False)
    loaded = [generation for generation, percent in samples if generation and (percent or 0) >= _LOADED_PERCENT]
    latest = loaded[-_MIN_LOADED_SAMPLES:]
    if len(latest) < _MIN_LOADED_SAMPLES:
        if link.max_generation not in generations:
            yield _GENERATION_NOT_JUDGED("skip")
    elif max(latest) < link.max_generation:
        finding = _GENERATION_LOW("warn")
        yield with_limit(finding, max(latest), "generation", link.max_generation, "what the GPU and the host can do")


def _on_grace(link: Pcie) -> bool:
    return bool(link.c2c) or tables.model(link.gpu.name).grace


def _problems(link: Pcie, evidence: Evidence[Pcie]) -> Iterator[Finding]:
    yield from state.missing_value(evidence, link, "PCIe width", lambda other: other.width)
    yield from state.missing_value(evidence, link, "count of replays", lambda other: other.replays)
    if link.replays and link.replays > _MAX_REPLAYS:
        finding = _REPLAYS_HIGH("warn", "The PCIe link has had many replays (resent packets).")
        yield with_limit(finding, link.replays, "replays", _MAX_REPLAYS, "a day of DCGM's 8 a minute")
    if not _on_grace(link):
        yield from _width(link, evidence)


def _width(link: Pcie, evidence: Evidence[Pcie]) -> Iterator[Finding]:
    configured = evidence.config.limits.pcie_width
    if link.width is None:
        if configured and evidence.gpu_inventory and not link.errors:
            yield site_limits.unread("pcie_width", "the GPU's PCIe width")
        return
    peer_width = majority(other.width for other in evidence.readings if other.gpu.name == link.gpu.name)
    model_width = tables.model(link.gpu.name).pcie_width
    rules: list[tuple[int | None, Status, str]] = [
        (peer_width and min(peer_width, model_width or peer_width), "fail", "the node's other GPUs"),
        (model_width or link.max_width, "warn", "the card's own width"),
    ]
    if configured:
        rules = [(configured, "fail", "limits.pcie_width")]
    for floor, status, source in rules:
        if floor and link.width < floor:
            action = f"{_RESEAT} If this width is intended, set limits.pcie_width."
            yield with_limit(_WIDTH_LOW(status, action=action), link.width, "lanes", floor, source)
            return
    if configured:
        yield site_limits.met("pcie_width", value=link.width, unit="lanes", limit=configured)


def _summary(link: Pcie) -> Finding:
    if link.width is None:
        return _NOT_SHOWN("skip")
    replays = "" if link.replays is None else f", {link.replays:,} replay{'s' * (link.replays != 1)}"
    grace = ", as expected with NVLink-C2C" if _on_grace(link) else ""
    return _OK("pass", f"Width x{link.width}{grace}{replays}.", value=link.width, unit="lanes")


CHECK = NodeCheck(
    name="pcie",
    proves="Every GPU's PCIe link has all its lanes, and few replays.",
    level="passive",
    per="gpu",
    reading=Pcie,
    measure=measure,
    judge=judge,
)
