"""A limit of the config counts as met only if a reading was compared with it."""

import pytest
from made_up_runs import readings
from record_faults import on, on_all_gpus
from stored_runs import FOUR, B, codes, report, store

PASSIVE = {"level": "passive"}
MEMORY_COUNTS = ("corrected", "uncorrected", "remapped_correctable", "remapped_uncorrectable", "retired_pages")


def gpus(check, field):
    return lambda value, *nodes: [on_all_gpus(check, node, **{field: value}) for node in nodes]


def ports(gbps, *nodes):
    @on(*nodes)
    def change(lines):
        for port in (port for found in readings(lines, "network") for port in found["ports"]):
            port["gbps"] = gbps

    return [change]


# For each limit: the healthy value, and what changes that value on some nodes.
LIMITS = {
    "power_limit_w": (700, gpus("thermal", "power_limit_w")),
    "sm_clock_mhz": (1980, gpus("thermal", "clock_setting_mhz")),
    "pcie_width": (16, gpus("pcie", "width")),
    "port_gbps": (400, ports),
}


@pytest.mark.parametrize("key", LIMITS)
def test_a_limit_that_is_met_gives_the_reading(key):
    healthy, _ = LIMITS[key]
    result = report(store("run", limits={key: healthy // 2}, **PASSIVE))
    met = {(f["node"], f["source"], f["value"], f["limit"]) for f in result.having(code="limit.met")}
    assert (result.verdict, met) == ("pass", {(node, f"limits.{key}", healthy, healthy // 2) for node in FOUR})


@pytest.mark.parametrize("key", LIMITS)
def test_a_limit_with_no_reading_is_never_met(key):
    healthy, change = LIMITS[key]
    result = report(store("run", *change(None, *FOUR), limits={key: healthy}, **PASSIVE))
    assert result.having(code="limit.met") == []
    assert codes(result) == (set() if key == "sm_clock_mhz" else {("error", "limit.no-reading")})


@pytest.mark.parametrize("key", LIMITS)
def test_a_value_that_no_node_shows_raises_no_alarm_without_a_limit(key):
    assert report(store("run", *LIMITS[key][1](None, *FOUR), require="thermal,network", **PASSIVE)).alarms == []


@pytest.mark.parametrize("has_limit", [True, False])
@pytest.mark.parametrize("key", LIMITS)
def test_a_retest_with_no_reading_clears_nothing(key, has_limit):
    healthy, change = LIMITS[key]
    settings = {"limits": {key: healthy} if has_limit else {}, **PASSIVE}
    found = codes(report(store("run", *change(healthy // 2, B), days_ago=1, **settings)))
    assert found and found <= codes(report("run", store("blind", *change(None, B), nodes=[B], **settings)))
    assert report("run", store("mended", nodes=[B], **settings)).alarms == []


@pytest.mark.parametrize(
    ("check", "limits", "hidden"),
    [
        ("thermal", {"power_limit_w": 600}, {"samples": [{}, {}]}),
        ("thermal", {"sm_clock_mhz": 1900}, {"samples": [{}, {}]}),
        ("memory-health", {"ecc": True}, dict.fromkeys(MEMORY_COUNTS)),
    ],
)
def test_a_met_limit_does_not_stand_in_for_the_checks_own_readings(check, limits, hidden):
    changes = [on_all_gpus(check, node, **hidden) for node in FOUR]
    result = report(store("run", *changes, limits=limits, require=check, **PASSIVE))
    assert codes(result) == {("error", "run.required-not-run")}


def test_the_width_on_grace_is_not_held_to_the_limit():
    changes = [on_all_gpus("pcie", node, width=None, c2c=True) for node in FOUR]
    result = report(store("run", *changes, limits={"pcie_width": 16}, **PASSIVE))
    assert result.alarms == result.having(code="limit.met") == []


def test_a_missed_floor_of_nccl_tests_has_a_code_of_its_own():
    result = report(store("run", only="nccl-tests", limits={"nccl_min_busbw": 600}))
    assert codes(result) == {("fail", "nccl-tests.under-floor")}
