"""However an owed reading is lost or spoilt, and whatever a faulty node is labelled, that node is never good."""

import functools
import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from made_up_runs import readings, uuid
from msgspec.structs import replace
from record_faults import copies, on, other_board, port, scaled, slow_rails
from stored_runs import NODE_STAGE, A, B, C, codes, edited, hosts, narrow, report, rewrite, store, wrong

from gpu_probe._judge import judge, verdicts
from gpu_probe._model.records import STAGES, Reading, Result, Run
from gpu_probe._store.run_folder import RunFolder

NODES = (A, B, C)
NEVER_ZERO = {
    "thermal": ["slowdown_c", "power_limit_w"],
    "pcie": ["width"],
    "network": ["gbps"],
    "host": ["ram"],
    "matmul": ["elements"],
    "arithmetic": ["cases"],
    "transfer": ["gbps", "copies", "bytes_each"],
    "memory": ["gbps", "tested", "free", "patterns"],
    "burn": ["tflops", "products", "seconds"],
    "peer-copies": ["copies"],
    "collectives": ["results", "ranks"],
    "node-bandwidth": ["timings", "results", "ranks"],
    "framework": ["results", "ranks"],
    "links": ["timings", "results", "ranks"],
    "rdma": ["sent_gbps", "received_gbps", "latency_us"],
    "all-nodes": ["timings", "results", "ranks"],
    "parallel-groups": ["results"],
    "train": ["planned", "batch_size", "first_loss", "median", "compute"],
    "replay": ["steps"],
    "llm": ["tflops", "steps", "last_step", "seconds", "median", "longest", "width", "layers", "world", "loss"],
    "checkpoint": ["size_bytes"],
}
"""The fields that a pass rests on. In a list, the last number is spoilt."""
COUNTS = {"memory-health": ["corrected", "uncorrected"], "pcie": ["replays"], "matmul": ["wrong"]}
SPEEDS = ("gbps", "tflops")
MAY_BE_UNKNOWN = ("slowdown_c", "power_limit_w")


@functools.cache
def healthy():
    with tempfile.TemporaryDirectory() as folder:
        return RunFolder(store(Path(folder, "run"), nodes=NODES)).current().load()


def node_states(stage, node, records):
    manifest = replace(healthy().manifest, stages=(stage,))
    result = judge(Run(manifest, {**healthy().records, (stage, node): records}))
    return verdicts.node_states(verdicts.for_acceptance(result, manifest.config))


def is_owed(record):
    """NCCL need not log its route. Other windows of the telemetry stand in for one, and `{}` is a sign of life."""
    if not isinstance(record, Reading):
        return isinstance(record, Result)
    data = record.decoded(dict)
    return bool(data) and "route" not in data and (record.check != "telemetry" or "thresholds" in data)


def places(value, field):
    """Yields the container and the key of each number under that name."""
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if key == field and isinstance(each, list):
            last = each[-1][2] if field == "copies" else each[-1] if field == "timings" else each
            yield last, -1
        elif key == field:
            yield value, key
        elif isinstance(each, dict | list) and key != "card":
            yield from places(each, field)


@functools.cache
def owed():
    """By stage, check and what is done to it, so that a check with few readings is drawn as often as any."""
    found = {}
    for (stage, node), records in healthy().records.items():
        for at, record in enumerate(records):
            if is_owed(record):
                found.setdefault((stage, record.check, type(record).__name__, None), []).append((node, at))
            if isinstance(record, Reading):
                for field, value in spoilings(record.check):
                    if any(places(record.decoded(dict), field)):
                        found.setdefault((stage, record.check, field, repr(value)), []).append((node, at, value))
    return found


def spoilings(check):
    for field in NEVER_ZERO.get(check, ()):
        values = [0, -3, *[None] * (field not in MAY_BE_UNKNOWN), *[1e6] * (field in SPEEDS)]
        yield from ((field, value) for value in values)
    yield from ((field, value) for field in COUNTS.get(check, ()) for value in (None, -1))


def assert_not_good_and_none_bad(key, target, position=0):
    (stage, _, field, _), (node, at, *value) = key, target
    records = list(healthy().records[stage, node])
    if value:
        found = list(places(data := records[at].decoded(dict), field))
        container, name = found[position % len(found)]
        container[name] = value[0]
        records[at] = replace(records[at], data=Reading.of(data, check="").data)
    else:
        del records[at]
    states = node_states(stage, node, records)
    assert states[node] not in ("pass", "warn"), (key, target)
    assert "bad" not in states.values(), (key, target)


@pytest.mark.parametrize("stage", STAGES)
def test_the_unspoilt_run_passes(stage):
    assert set(node_states(stage, A, healthy().records[stage, A]).values()) == {"pass"}


@settings(max_examples=250)
@given(st.data())
def test_a_node_with_an_owed_reading_removed_or_spoilt_is_never_good(data):
    key = data.draw(st.sampled_from(sorted(owed(), key=str)))
    assert_not_good_and_none_bad(key, data.draw(st.sampled_from(owed()[key])), data.draw(st.integers(0, 7)))


@pytest.mark.long
def test_nor_with_any_single_one_of_them():
    for key, targets in owed().items():
        for position, target in enumerate(target for target in targets if target[0] == A):
            assert_not_good_and_none_bad(key, target, position)


FAULTS = {
    "port down": port(5, B, state="DOWN"),
    "port slow": port(0, B, gbps=200),
    "slow GPUs": scaled("burn", "tflops", 0.84, B),
    "slow memory": scaled("memory", "gbps", 0.8, B),
    "slow host link": scaled("transfer", "gbps", 0.5, B),
    "slow rail": slow_rails(0.8, [2], B),
    "slow pair": copies(lambda *way: way == (0, 7), B, gbps=20),
    "narrow link": narrow(B, 2),
    "wrong product": wrong(B, 4),
}
LABELS = st.text(st.characters(codec="utf-8"), max_size=12)


@settings(max_examples=25, phases=[Phase.generate])
@given(st.sampled_from(sorted(FAULTS)), LABELS, st.fixed_dictionaries({}, optional=dict.fromkeys("hkvs", LABELS)))
def test_no_label_gets_a_faulty_node_into_the_good_ones(fault, board, labels):
    @on(B)
    def relabel(lines):
        for line in lines:
            if line["kind"] == "began":
                line["hostname"] = labels.get("h", B)
            elif line["kind"] == "arrival":
                line["switch"] = labels.get("s")
        for data in readings(lines, "drift"):
            data["traits"] |= {
                name: labels[name[0].lower()] for name in ("kernel", "VBIOS") if name[0].lower() in labels
            }

    with tempfile.TemporaryDirectory() as folder:
        changes = FAULTS[fault], other_board(B, name=board), relabel
        bad, good = hosts(store(folder, *changes, skip="train,nccl-tests,gpu-burn,telemetry,arithmetic"))
    assert good == "gpu[0001,0003-0004]"
    assert bad in ("", B)


@pytest.mark.parametrize("tflops", [None, 0, -679, 2000, 1e6])
def test_an_impossible_speed_is_an_error_and_no_reference_for_the_others(tflops):
    [alarm] = report(store("run", edited(B, "burn", 3, tflops=tflops), only="burn")).alarms
    assert (alarm["status"], alarm["code"]) == ("error", "reading.impossible")
    assert (alarm["node"], alarm["gpu"]["index"]) == (B, 3)


@pytest.mark.parametrize(
    ("check", "fields", "code"),
    [
        ("burn", {"wrong": 2, "example": "1 for 2", "seconds": None}, "burn.wrong-values"),
        ("burn", {"wrong_reference": "1 for 2", "fingerprint": "other", "products": -1}, "bits.beyond-bounds"),
        ("matmul", {"wrong": 1, "elements": None}, "matmul.wrong-values"),
        ("transfer", {"corrupted": 1, "gbps": None}, "transfer.wrong-values"),
        ("memory-health", {"uncorrected": 4, "corrected": -1}, "memory-health.ecc-uncorrectable"),
        ("node-bandwidth", {"wrong": 1, "example": "1 for 2", "timings": [[8, None]]}, "group.wrong-values"),
        ("collectives", {"wrong": 1, "results": -1}, "group.wrong-values"),
    ],
)
def test_wrong_values_beside_an_impossible_reading_still_count(check, fields, code):
    result = report(store("run", edited(B, check, 3, **fields), only=check))
    assert codes(result) == {("fail", code), ("error", "reading.impossible")}


def test_one_uuid_on_two_nodes_is_an_error_for_both():
    rewrite(store("run", **NODE_STAGE), uuid(C, 6), uuid(A, 1))
    [alarm] = report("run").alarms
    assert (alarm["status"], alarm["code"], alarm["suspects"]) == ("error", "inventory.uuid-repeated", [A, C])
    assert hosts("run") == ("", "gpu[0002,0004]")


def timings(check, edit):
    @on(B)
    def change(lines):
        for data in (data for data in readings(lines, check, 0) if "timings" in data):
            data["timings"] = edit(data["timings"])

    return change


def five_times_as_fast(measured):
    return [[size, seconds / 5] for size, seconds in measured]


@pytest.mark.parametrize(
    ("check", "change"),
    [
        ("links", timings("links", five_times_as_fast)),
        ("links", timings("links", lambda measured: measured[:3])),
        ("node-bandwidth", timings("node-bandwidth", five_times_as_fast)),
        ("node-bandwidth", timings("node-bandwidth", lambda measured: measured[:3])),
        ("transfer", edited(B, "transfer", 1, gbps=400)),
        ("burn", edited(B, "burn", 1, began=1e308)),
    ],
)
def test_what_this_hardware_cannot_have_measured_is_an_error(check, change):
    assert codes(report(store("run", change, only=check))) == {("error", "reading.impossible")}
