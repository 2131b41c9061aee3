"""One node's records of one stage, indexed for the judges."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpu_probe._model.check import Check, TrainingCheck
from gpu_probe._model.comparisons import CardUnderLoad, FromOtherChecks
from gpu_probe._model.gpu_inventory import Inventory
from gpu_probe._model.gpu_state import Card
from gpu_probe._model.records import (
    INVENTORY,
    Began,
    Devices,
    Gpu,
    Manifest,
    Outcome,
    Reading,
    Record,
    all_decoded,
)
from gpu_probe._model.task import Evidence
from gpu_probe._rules import node_groups, validity

R = TypeVar("R", bound=Record)


class NodeRecords:
    def __init__(self, node: str, records: Sequence[Record], checks: Sequence[Check[Any]] = ()) -> None:
        """Indexes the records. `checks` are the stage's planned checks, which only `evidence` and `cards` need."""
        self.node = node
        self._checks = checks
        self._by_kind: dict[type, list[Any]] = defaultdict(list)
        self.readings: dict[tuple[str, int | None], list[Reading]] = defaultdict(list)
        for record in records:
            self._by_kind[type(record)].append(record)
        for reading in self.all(Reading):
            self.readings[reading.check, reading.local_rank].append(reading)
        self.outcomes = {(o.check, o.local_rank): o for o in self.all(Outcome) if o.round is None}
        self.devices = next(iter(self.all(Devices)), Devices(local_size=0))
        self.cpus = min((began.cpus for began in self.all(Began)), default=None)
        self._evidence: dict[tuple[str, int | None], Evidence[Any]] = {}
        self._context: Evidence[Any] | None = None
        self.invalid_readings: dict[tuple[str, int | None], str] = {}
        """For each check and local rank, the reason why some stored values are missing from its `evidence`."""

    def add_from_other_checks(self) -> None:
        """Gives a result to each check that has none, and whose reading can be built from those of others."""
        for check in self._checks if self.devices.local_size else ():
            key = check.name, None
            if (rule := check.rule(FromOtherChecks)) and key not in self.outcomes and not self.readings.get(key):
                self.readings[key] = [Reading.of(rule.of(self._first_reading), check=check.name)]
                self.outcomes[key] = Outcome(check=check.name, state="done")

    def _first_reading(self, check: Check[Any]) -> Any:
        with contextlib.suppress(IndexError, msgspec.ValidationError):
            return self.readings.get((check.name, None), [])[0].decoded(check.reading)
        return None

    def all(self, kind: type[R]) -> Sequence[R]:
        return self._by_kind.get(kind, ())

    def local_ranks(self, check: Check[Any]) -> Sequence[int | None]:
        return range(self.devices.local_size) if check.runs_on_each_gpu else [None]

    def gpu(self, local_rank: int | None) -> Gpu | None:
        gpus = self.devices.gpus
        return gpus[local_rank % len(gpus)] if gpus and local_rank is not None else None

    def rank(self, check: Check[Any], local_rank: int | None) -> int | None:
        if not isinstance(check, TrainingCheck):
            return None
        for result in (
            self.outcomes.get((check.name, local_rank)),
            *self.readings.get((check.name, local_rank), ())[:1],
        ):
            if result and result.rank is not None:
                return result.rank
        return None

    def is_done(self, check: Check[Any], local_rank: int | None) -> bool:
        outcome = self.outcomes.get((check.name, local_rank))
        return bool(outcome and outcome.state == "done") and (check.name, local_rank) not in self.invalid_readings

    @functools.cached_property
    def inventory(self) -> Inventory | None:
        try:
            return self.readings[INVENTORY, None][0].decoded(Inventory)
        except (IndexError, msgspec.ValidationError):
            return None

    @functools.cached_property
    def cards(self) -> dict[str, Card]:
        """Returns each GPU's settings by UUID: as a check saw them under load, or else from the inventory."""
        cards = dict(self.inventory.cards if self.inventory else {})
        for check in self._checks:
            for local_rank, gpu in enumerate(self.devices.gpus) if (rule := check.rule(CardUnderLoad)) else ():
                for reading in self.readings.get((check.name, local_rank), ())[:1]:
                    with contextlib.suppress(msgspec.ValidationError):
                        if rule and (card := rule.of(reading.decoded(check.reading))):
                            cards[gpu.uuid or ""] = card
        return cards

    def evidence(self, manifest: Manifest, check: Check[Any], local_rank: int | None) -> Evidence[Any]:
        """Moves impossible values to `invalid_readings`. Raises ValidationError if no value is left."""
        key = check.name, local_rank
        if key not in self._evidence:
            try:
                readings = all_decoded(self.readings.get(key, ()), check.reading)
            except msgspec.ValidationError as error:
                self.invalid_readings[key], stored = str(error), (reading.data for reading in self.readings[key])
                # A GPU that was dropped from the inventory would look lost.
                if check.name == INVENTORY or not (readings := validity.salvaged(stored, check.reading)):
                    raise
            context = self._context or self._node_context(manifest)
            self._evidence[key] = replace(context, readings=readings, gpu=self.gpu(local_rank), check=check.name)
        return self._evidence[key]

    def evidence_by_rank(self, manifest: Manifest, check: Check[Any]) -> Iterator[tuple[int | None, Evidence[Any]]]:
        """Yields each local rank with its evidence, if that is readable. The node's findings report the others."""
        for local_rank in self.local_ranks(check):
            if self.readings.get((check.name, local_rank)):
                try:
                    yield local_rank, self.evidence(manifest, check, local_rank)
                except msgspec.ValidationError:
                    continue

    def _node_context(self, manifest: Manifest) -> Evidence[Any]:
        config = node_groups.config_of(manifest.config, self.node)
        loads = {check.name for check in self._checks if check.loads_gpus}
        done = (outcome for outcome in self.all(Outcome) if outcome.state == "done" and outcome.check in loads)
        self._context = Evidence(
            (),
            config,
            self.devices.gpus,
            manifest.granted_gpus.get(self.node),
            self.cpus,
            self.inventory.as_configured(config) if self.inventory else None,
            loading=bool(loads),
            cards=self.cards,
            local_size=self.devices.local_size,
            loaded_seconds=sum({outcome.check: outcome.seconds or 0 for outcome in done}.values()),
            asks_for_sockets=any(began.asks_for_sockets for began in self.all(Began)),
        )
        return self._context
