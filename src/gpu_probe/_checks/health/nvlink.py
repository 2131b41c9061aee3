"""Checks the NVLinks, their error counters, and whether each GPU has joined the NVSwitch fabric."""

from collections.abc import Iterator, Sequence

from gpu_probe._checks.health import site_limits, state
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.gpu_state import NvLinks
from gpu_probe._model.records import Finding, Status
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings
from gpu_probe._rules import tables
from gpu_probe._rules.votes import majority

_MAX_ERRORS = {"recovery": 10, "replay": 10_000, "crc": 1_000_000}
_MAX_ERRORS_PER_MINUTE = {"replay": 60, "crc": 6000}
_RETRAIN = "Exclude the node, and reset all its GPUs or reboot. If this comes back, have the board or bridge serviced."
_START_MANAGER = "Start nvidia-fabricmanager (its version must match the driver's), and read its log."
_RACK_MANAGER = "Check the fabric manager and the partition on this rack's NVLink switch trays, where it runs."

_ERRORS_HIGH = Code("nvlink.errors-high", "The NVLinks counted many errors.", _RETRAIN)
_WENT_DOWN = Code("nvlink.went-down", "An NVLink went down under load.", _RETRAIN)
_FABRIC_NOT_JOINED = Code(
    "nvlink.fabric-not-joined", "The GPU has not joined the NVLink fabric.", _START_MANAGER, is_unusable=True
)
_FABRIC_UNHEALTHY = Code("nvlink.fabric-unhealthy", "The driver reports an unhealthy NVLink fabric.", _RETRAIN)
_FABRIC_LIMITED = Code("nvlink.fabric-limited", "The GPU's NVLink fabric runs at limited capacity.", _RETRAIN)
_NONE_SHOWN = Code("nvlink.none-shown", "limits.nvlinks requires NVLinks, but the driver shows none.", state.COMPARE)
_ALL_DOWN = Code("nvlink.all-down", "No NVLink is up on any GPU of the board.", _START_MANAGER, is_unusable=True)
_OK = Code("nvlink.ok", "The GPU's NVLinks are up, or it has joined its fabric.")
_NONE = Code("nvlink.none", "No NVLink is up or shown, and this model does not require any.", gap="not-applicable")
_LINKS_DOWN = Code("nvlink.links-down", "The GPU has fewer NVLinks up than it should.", _RETRAIN, reached_in=_OK)
_NOT_SHOWN = Code("nvlink.not-shown", "No NVLink is up or shown.", gap="not-applicable", is_unavailable=True)


def measure(task: Task) -> Iterator[NvLinks]:
    return map(gpu_readings.nvlinks, task.need_gpus())


def judge(evidence: Evidence[NvLinks]) -> Iterator[Finding]:
    def problems(links: NvLinks) -> Iterator[Finding]:
        yield from _fabric(links)
        if _fabric_is_ready(links):  # The links are not trained until the fabric is ready.
            yield from _missing_links(links, evidence)
        for kind, limit in _MAX_ERRORS.items():
            if links.counts.get(kind, 0) > limit:
                finding = _ERRORS_HIGH("warn", f"The NVLinks have had many {kind} errors.")
                yield with_limit(finding, links.counts[kind], "errors", limit, tables.DEFAULT_SOURCE)

    return state.judge_gpus(evidence.readings, problems, _summary)


def changes(before: NvLinks, after: NvLinks, seconds: float) -> Iterator[Finding]:
    known = {finding.code for finding in _fabric(before)}
    yield from (finding for finding in _fabric(after) if finding.code not in known)
    if dropped := [] if after.errors else sorted(set(before.up or ()) - set(after.up or ())):
        yield _WENT_DOWN("fail", f"NVLink {_numbers(dropped)} went down.")
    for kind in after.counts:
        errors = state.growth(before.counts.get(kind), after.counts[kind])
        if errors > (allowed := state.allowance(_MAX_ERRORS_PER_MINUTE.get(kind, 0), seconds)):
            finding = _ERRORS_HIGH("fail" if kind == "recovery" else "warn", f"The NVLinks had {kind} errors.")
            yield with_limit(finding, errors, "errors", allowed, tables.DEFAULT_SOURCE)


def _fabric_is_ready(links: NvLinks) -> bool:
    return links.fabric_state is None or (links.fabric_state, links.fabric_status or "Success") == (
        "Completed",
        "Success",
    )


def _manager(links: NvLinks) -> str:
    return _RACK_MANAGER if tables.model(links.gpu.name).grace else _START_MANAGER


def _fabric(links: NvLinks) -> Iterator[Finding]:
    health = (links.fabric_health or "").lower()
    if not _fabric_is_ready(links):
        why = links.fabric_status if links.fabric_state == "Completed" else links.fabric_state
        yield _FABRIC_NOT_JOINED("error", f"The GPU has not joined the NVLink fabric ({why}).", _manager(links))
    elif health == "unhealthy":
        yield _FABRIC_UNHEALTHY("fail")
    elif health.startswith("limited"):
        yield _FABRIC_LIMITED("warn")


def _missing_links(links: NvLinks, evidence: Evidence[NvLinks]) -> Iterator[Finding]:
    configured, up = evidence.config.limits.nvlinks, len(links.up or ())
    mig_gpus = evidence.gpu_inventory.mig_cards if evidence.gpu_inventory else ()
    peers = [other for other in evidence.readings if other.gpu.name == links.gpu.name and other.gpu not in mig_gpus]
    if links.errors or (links.gpu in mig_gpus and not up):  # MIG turns an A100's links off.
        return
    if links.up is None and not any(other.up for other in peers):
        if configured and evidence.gpu_inventory:
            yield _NONE_SHOWN("error", source="limits.nvlinks")
        return
    if configured is None and _board_has_no_link_up(links, peers):
        action = f"{_manager(links)} If the links are off on purpose, set limits.nvlinks = 0."
        yield _ALL_DOWN("error", f"No NVLink is up on any of the {len(peers)} GPUs.", action)
        return
    from_config: tuple[int, Status, str] = (configured or 0, "fail", "limits.nvlinks")
    floor, status, source = _expected(links, peers) if configured is None else from_config
    if up < floor:
        down = f": {_numbers(links.down)}" if up and links.down else ""
        yield with_limit(_LINKS_DOWN(status, f"NVLinks are down{down}."), up, "links up", floor, source)
    elif configured:
        yield site_limits.met("nvlinks", value=up, unit="links up", limit=configured)


def _board_has_no_link_up(links: NvLinks, peers: Sequence[NvLinks]) -> bool:
    """Returns whether a board has no link up. Up to Ampere, that is the only sign of a stopped fabric manager."""
    is_a_board = tables.model(links.gpu.name).nvlinks and len(peers) >= tables.GPUS_PER_BOARD / 2
    return bool(is_a_board) and links.fabric_state is None and not any(other.up for other in peers)


def _expected(links: NvLinks, peers: Sequence[NvLinks]) -> tuple[int, Status, str]:
    """Returns how many links should be up, the status if fewer are, and the source of that number."""
    counts, on_fabric = [len(other.up or ()) for other in peers], links.fabric_state is not None
    if not (model_count := (model := tables.model(links.gpu.name)).nvlinks):
        # Without a fabric, NVLink bridges are optional, so a GPU with no link may be healthy.
        peer_count = majority(counts) or int(on_fabric)
        return peer_count, "fail" if on_fabric else "warn", "the node's other GPUs" if peer_count > 1 else "the fabric"
    # A VM with part of a board has its links to the other GPUs off. All its GPUs lose as many, except in a mesh.
    partitioned = 1 < len(peers) < tables.GPUS_PER_BOARD and (len(set(counts)) == 1 or (model.mesh and all(counts)))
    wired = on_fabric or len(peers) >= tables.GPUS_PER_BOARD / 2
    is_single_gpu = len(peers) <= 1 and not links.up and not on_fabric
    return 0 if is_single_gpu else model_count, "fail" if wired and not partitioned else "warn", "the model's count"


def _summary(links: NvLinks) -> Finding:
    fabric = "joined to the fabric" if links.fabric_state else ""
    if not links.up:
        if fabric:
            return _OK("pass", f"Joined to the fabric; its links are {'off' if links.down else 'not shown'}.")
        return (_NOT_SHOWN if tables.model(links.gpu.name).nvlinks else _NONE)("skip")
    errors = f"{sum(links.counts.values()):,} errors" if links.counts else "errors not shown"
    message = f"{', '.join(filter(None, (f'{len(links.up)} links up', errors, fabric)))}."
    return _OK("pass", message, value=len(links.up), unit="links up")


def _numbers(links: list[int]) -> str:
    return ", ".join(map(str, links))


CHECK = NodeCheck(
    name="nvlink",
    proves="Every NVLink is up, with few errors, and the GPUs have joined their fabric.",
    level="passive",
    per="gpu",
    reading=NvLinks,
    measure=measure,
    judge=judge,
)
