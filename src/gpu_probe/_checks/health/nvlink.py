"""NVLinks and their errors, and each GPU's place in the NVSwitch fabric."""

from collections.abc import Iterator, Sequence

from gpu_probe._checks.health import state
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.gpu_state import NvLinks
from gpu_probe._model.records import Finding, Status
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings
from gpu_probe._rules import tables
from gpu_probe._rules.votes import majority

_MOST_ERRORS = {"recovery": 10, "replay": 10_000, "crc": 1_000_000}
_MOST_A_MINUTE = {"replay": 60, "crc": 6000}
_RETRAIN = "Exclude the node, and reset all its GPUs or reboot. If this comes back, have the board or bridge serviced."
_START_MANAGER = "Start nvidia-fabricmanager, of the driver's version, and read its log."
_RACK_MANAGER = "This rack runs its fabric manager on the NVLink switch trays: check it, and the partition, there."

_ERRORS_HIGH = Code("nvlink.errors-high", "The NVLinks counted many errors.", _RETRAIN)
_WENT_DOWN = Code("nvlink.went-down", "An NVLink went down under load.", _RETRAIN)
_FABRIC_NOT_JOINED = Code("nvlink.fabric-not-joined", "The GPU has not joined the NVLink fabric.", _START_MANAGER)
_FABRIC_UNHEALTHY = Code("nvlink.fabric-unhealthy", "The driver calls the GPU's NVLink fabric unhealthy.", _RETRAIN)
_FABRIC_LIMITED = Code("nvlink.fabric-limited", "The GPU's NVLink fabric runs at limited capacity.", _RETRAIN)
_NONE_SHOWN = Code("nvlink.none-shown", "limits.nvlinks asks for NVLinks, but the driver shows none.", state.COMPARE)
_ALL_DOWN = Code("nvlink.all-down", "No NVLink is up on any GPU of the board.", _START_MANAGER)
_OK = Code("nvlink.ok", "The GPU's NVLinks are up, or it has joined its fabric.")
_NONE = Code("nvlink.none", "No NVLink is up or shown, and this model need not have any.", gap="not-applicable")
_LINKS_DOWN = Code("nvlink.links-down", "The GPU has fewer NVLinks up than it should.", _RETRAIN, reached_in=_OK)
_NOT_SHOWN = Code("nvlink.not-shown", "No NVLink is up or shown.", gap="not-applicable", is_unseen=True)


def measure(task: Task) -> Iterator[NvLinks]:
    return map(gpu_readings.nvlinks, task.need_gpus())


def judge(evidence: Evidence[NvLinks]) -> Iterator[Finding]:
    def problems(links: NvLinks) -> Iterator[Finding]:
        yield from _fabric(links)
        if _fabric_is_ready(links):  # Until it is, the links are not trained.
            yield from _missing_links(links, evidence)
        for kind, most in _MOST_ERRORS.items():
            if links.counts.get(kind, 0) > most:
                finding = _ERRORS_HIGH("warn", f"The NVLinks have had many {kind} errors.")
                yield with_limit(finding, links.counts[kind], "errors", most, tables.OURS)

    return state.judge_each(evidence.readings, problems, _summary)


def changes(before: NvLinks, after: NvLinks, seconds: float) -> Iterator[Finding]:
    known = {finding.code for finding in _fabric(before)}
    yield from (finding for finding in _fabric(after) if finding.code not in known)
    if dropped := [] if after.errors else sorted(set(before.up or ()) - set(after.up or ())):
        yield _WENT_DOWN("fail", f"NVLink {_numbers(dropped)} went down.")
    for kind in after.counts:
        errors = state.growth(before.counts.get(kind), after.counts[kind])
        if errors > (allowed := state.allowance(_MOST_A_MINUTE.get(kind, 0), seconds)):
            finding = _ERRORS_HIGH("fail" if kind == "recovery" else "warn", f"The NVLinks had {kind} errors.")
            yield with_limit(finding, errors, "errors", allowed, tables.OURS)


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
    site, up = evidence.config.limits.nvlinks, len(links.up or ())
    sliced = evidence.gpu_inventory.mig_cards if evidence.gpu_inventory else ()
    alike = [other for other in evidence.readings if other.gpu.name == links.gpu.name and other.gpu not in sliced]
    if links.errors or (links.gpu in sliced and not up):  # MIG turns an A100's links off.
        return
    if links.up is None and not any(other.up for other in alike):
        if site and evidence.gpu_inventory:
            yield _NONE_SHOWN("error")
        return
    if site is None and _board_is_dark(links, alike):
        action = f"{_manager(links)} If the links are off on purpose, set limits.nvlinks = 0."
        yield _ALL_DOWN("error", f"No NVLink is up on any of the {len(alike)} GPUs.", action)
        return
    by_site: tuple[int, Status, str] = (site or 0, "fail", "limits.nvlinks")
    floor, status, source = _expected(links, alike) if site is None else by_site
    if up < floor:
        down = f": {_numbers(links.down)}" if up and links.down else ""
        yield with_limit(_LINKS_DOWN(status, f"NVLinks are down{down}."), up, "links up", floor, source)


def _board_is_dark(links: NvLinks, alike: Sequence[NvLinks]) -> bool:
    """Up to Ampere that is all that shows of a fabric manager that does not run."""
    is_a_board = tables.model(links.gpu.name).nvlinks and len(alike) >= tables.GPUS_A_BOARD / 2
    return bool(is_a_board) and links.fabric_state is None and not any(other.up for other in alike)


def _expected(links: NvLinks, alike: Sequence[NvLinks]) -> tuple[int, Status, str]:
    """How many links should be up, what it is to have fewer, and by whose word."""
    counts, on_fabric = [len(other.up or ()) for other in alike], links.fabric_state is not None
    if not (table := (model := tables.model(links.gpu.name)).nvlinks):
        # Off a fabric, bridges are optional, so a card without one need not be broken.
        usual = majority(counts) or int(on_fabric)
        return usual, "fail" if on_fabric else "warn", "the node's other GPUs" if usual > 1 else "the fabric"
    # A virtual machine with part of a board has the links to the rest turned off: on all alike, but for a mesh.
    partitioned = 1 < len(alike) < tables.GPUS_A_BOARD and (len(set(counts)) == 1 or (model.mesh and all(counts)))
    wired = on_fabric or len(alike) >= tables.GPUS_A_BOARD / 2
    lone = len(alike) <= 1 and not links.up and not on_fabric
    return 0 if lone else table, "fail" if wired and not partitioned else "warn", "the model's count"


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
