"""One node's records of one stage, sorted for the judges."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpu_probe._checks import CHECKS, burn, inventory, of_stage, validity
from gpu_probe._checks.inventory import Inventory
from gpu_probe._checks.spec import Check, Evidence
from gpu_probe._gpu_state import Card
from gpu_probe._judge import alike
from gpu_probe._records import (
    STAGES,
    Began,
    Devices,
    Gpu,
    Manifest,
    Outcome,
    Reading,
    Record,
    Stage,
    all_decoded,
)

R = TypeVar("R", bound=Record)


class NodeRecords:
    def __init__(self, node: str, records: Sequence[Record]) -> None:
        self.node = node
        self._stage = next((stage for stage in STAGES if records and records[0].stage == stage), STAGES[0])
        self._by_kind: dict[type, list[Any]] = defaultdict(list)
        self.readings: dict[tuple[str, int | None], list[Reading]] = defaultdict(list)
        for record in records:
            self._by_kind[type(record)].append(record)
        for reading in self.all(Reading):
            self.readings[reading.check, reading.slot].append(reading)
        self.outcomes = {(each.check, each.slot): each for each in self.all(Outcome) if each.round is None}
        self.devices = next(iter(self.all(Devices)), Devices(slots=0))
        self.cpus = min((began.cpus for began in self.all(Began)), default=None)
        self._evidence: dict[tuple[str, int | None], Evidence[Any]] = {}
        self._context: Evidence[Any] | None = None
        self.flaws: dict[tuple[str, int | None], str] = {}
        """By check and slot, why the `evidence` that was asked for lacks some of what is stored."""

    def all(self, kind: type[R]) -> Sequence[R]:
        return self._by_kind.get(kind, ())

    def slots(self, check: Check[Any]) -> Sequence[int | None]:
        return range(self.devices.slots) if check.scope in ("gpu", "rank", "node-ranks") else [None]

    def gpu(self, slot: int | None) -> Gpu | None:
        gpus = self.devices.gpus
        return gpus[slot % len(gpus)] if gpus and slot is not None else None

    def rank(self, check: Check[Any], slot: int | None) -> int | None:
        if check.scope != "rank":
            return None
        for result in (self.outcomes.get((check.name, slot)), *self.readings.get((check.name, slot), ())[:1]):
            if result and result.rank is not None:
                return result.rank
        return None

    def is_done(self, check: Check[Any], slot: int | None) -> bool:
        outcome = self.outcomes.get((check.name, slot))
        return bool(outcome and outcome.state == "done") and (check.name, slot) not in self.flaws

    @functools.cached_property
    def inventory(self) -> Inventory | None:
        try:
            return self.readings[inventory.CHECK.name, None][0].decoded(Inventory)
        except (IndexError, msgspec.ValidationError):
            return None

    @functools.cached_property
    def cards(self) -> dict[str, Card]:
        """The burn's where it has run, since a locked clock shows only under load."""
        cards = dict(self.inventory.cards if self.inventory else {})
        for slot, gpu in enumerate(self.devices.gpus):
            for reading in self.readings.get((burn.CHECK.name, slot), ())[:1]:
                with contextlib.suppress(msgspec.ValidationError):
                    if setting := reading.decoded(burn.Round).setting:
                        cards[gpu.uuid or ""] = setting.card
        return cards

    def evidence(self, manifest: Manifest, check: Check[Any], slot: int | None) -> Evidence[Any]:
        """Leaves out impossible values, and notes them in `flaws`. Raises ValidationError if nothing is left."""
        key = check.name, slot
        if (found := self._evidence.get(key)) is None:
            try:
                found = self._decoded(manifest, check, slot)
            except msgspec.ValidationError as error:
                self.flaws[key], stored = str(error), (reading.data for reading in self.readings[key])
                # A GPU that was dropped from the inventory would look lost.
                if check is inventory.CHECK or not (readings := validity.salvaged(stored, check.reading)):
                    raise
                found = replace(self._context or self._of_the_node(manifest), readings=readings, gpu=self.gpu(slot))
            self._evidence[key] = found
        return found

    def _decoded(self, manifest: Manifest, check: Check[Any], slot: int | None) -> Evidence[Any]:
        readings = self.readings.get((check.name, slot), ())
        if check.by_readings_alone:
            return alike.evidence(check, readings)
        context = self._context or self._of_the_node(manifest)
        own = [self.inventory] if check is inventory.CHECK and len(readings) == 1 and self.inventory else None
        return replace(context, readings=own or all_decoded(readings, check.reading), gpu=self.gpu(slot))

    def each_evidence(self, manifest: Manifest, check: Check[Any]) -> Iterator[tuple[int | None, Evidence[Any]]]:
        """By slot, where there is some that can be read. The node's own findings tell of the rest."""
        for slot in self.slots(check):
            if self.readings.get((check.name, slot)):
                try:
                    yield slot, self.evidence(manifest, check, slot)
                except msgspec.ValidationError:
                    continue

    def _of_the_node(self, manifest: Manifest) -> Evidence[Any]:
        self._context = Evidence(
            (),
            manifest.config,
            self.devices.gpus,
            manifest.granted_gpus.get(self.node),
            self.cpus,
            self.inventory.as_the_site_sees_it(manifest.config) if self.inventory else None,
            loading=_has_a_load(manifest.checks, self._stage),
            cards=self.cards,
            slots=self.devices.slots,
            loaded_seconds=sum({each.check: each.seconds or 0 for each in self._loads()}.values()),
        )
        return self._context

    def _loads(self) -> Iterator[Outcome]:
        done = (outcome for outcome in self.all(Outcome) if outcome.state == "done")
        return (outcome for outcome in done if outcome.check in CHECKS and CHECKS[outcome.check].loads_gpus)


@functools.lru_cache
def _has_a_load(checks: tuple[str, ...], stage: Stage) -> bool:
    return any(check.loads_gpus for check in of_stage(checks, stage))
