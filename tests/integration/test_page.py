"""The HTML report, in a real browser."""

import os
import shutil
from pathlib import Path

import made_up_runs
import pytest
from helpers import DATA, run
from record_faults import built_with, on_all_gpus, port
from selenium import webdriver
from stored_runs import NODE_STAGE, A, B, C, D, command, dropped, lose, narrow, report, rewrite, slow, store, wrong

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    offline = ["disable-background-networking", "disable-component-update", "host-resolver-rules=MAP * ~NOTFOUND"]
    for option in ["headless", "disable-gpu", "no-proxy-server", *offline, *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{option}")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def opened(browser, *arguments):
    """Returns a function that gives the text of all that a selector finds."""
    assert command("report", *arguments, "--format=html", "--output=page.html").returncode != 2
    browser.get(Path("page.html").absolute().as_uri())
    assert not browser.get_log("browser") and not browser.execute_script(
        "return performance.getEntriesByType('resource')"
    )
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent.trim())"
    return lambda selector: browser.execute_script(script, selector)


def test_the_page_leads_with_the_verdict_and_holds_the_evidence(browser):
    texts = opened(browser, store("run", slow(B, 3, 0.8)))
    assert texts("h1") == [f"FAIL: do not train on {B}."]
    assert texts("h2") == [
        *("What to do", "Nodes and checks", "Speeds", "Links", "Bus bandwidth by size", "During the burn-in"),
        *(
            "Training ResNet50",
            "Training the language model",
            "To repeat the test",
            "Sign-off sheet",
        ),
    ]
    assert all(each in texts("#actions")[0] for each in (made_up_runs.uuid(B, 3), "serial 165000200003", "limit"))
    assert texts("#speeds li")[0].startswith(f"{B} GPU 3: 5") and len(texts("#speeds rect.low")) == 1
    assert texts("#burn figcaption") == ["Power, W", "Temperature, C", "SM clock, MHz"]
    assert (texts("#burn .key"), len(texts("#training polyline"))) == ([f"{B} GPU 3"] * 3, 24)
    assert texts("#llm figcaption") == ["Tokens/s of each GPU", "Loss", "Power, W", "Temperature, C"]
    assert "driver 580.178.04" in texts("#machines")[0]


def test_the_heat_map_needs_no_colour(browser):
    lose(store("run", wrong(A, 0), slow(B, 3, 0.93), **NODE_STAGE), C)
    texts = opened(browser, "run")
    assert texts("#heat-map th[scope=row]") == [A, C, B, D]
    signs = {kind: set(texts(f"#heat-map td.{kind}")) for kind in ("fail", "error", "warn", "pass")}
    assert signs == {"fail": {"X"}, "error": {"?"}, "warn": {"!"}, "pass": {"\u2713"}}
    assert texts("#heat-map th[scope=col]")[texts("#heat-map tr:nth-child(2) td").index("X")] == "matmul"


def test_in_print_nothing_runs_off_the_paper(browser):
    opened(browser, store("run", slow(B, 3, 0.8), nodes=made_up_runs.names(40)))
    a4 = {"width": 718, "height": 1000, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", a4)
    script = "return [...document.querySelectorAll('table, svg, pre')].map(e => e.getBoundingClientRect().left + e.scrollWidth)"  # noqa: E501
    edges = browser.execute_script(script)
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    assert max(edges) <= a4["width"]


def test_markup_from_outside_is_shown_and_not_obeyed(browser):
    markup = "</title></svg><img src=x onerror=alert(1)>"
    rewrite(store("run", wrong(A, 0, markup), **NODE_STAGE), made_up_runs.MODEL, markup)
    texts = opened(browser, "run")
    assert (texts("img"), markup in texts("#actions")[0], markup in texts("#machines")[0]) == ([], True, True)


@pytest.mark.parametrize("folder", sorted((DATA / "schema-1").iterdir()), ids=lambda folder: folder.name)
def test_every_stored_run_has_a_page(browser, folder):
    assert report(folder).verdict.upper() in opened(browser, folder)("h1")[0]


def test_the_command_on_the_page_repeats_the_run(browser, node):
    Path("it's here.toml").write_text(
        'skip = "drift"\n[limits]\nports = ["mlx5_0"]\npcie_width = 8\n[train]\nlr = 1e-5'
    )
    command("plan", "--level=passive", "--config=it's here.toml", "--out=run")
    run("bash", "-ec", opened(browser, "run")("#repeat pre")[0])
    first, again = (next(Path().glob(f"{name}/manifest.json")).read_text() for name in ("run", "gpu-probe-results/*"))
    assert first.partition('"nodes"')[2] == again.partition('"nodes"')[2]


def sheet(browser, *arguments):
    """Returns what was required, what was measured and the result, by criterion."""
    cells = opened(browser, *arguments)("#sign-off .criteria td")
    return {cells[at]: cells[at + 1 : at + 4] for at in range(0, len(cells), 4)}


def test_the_sheet_gives_each_criterion_its_own_result(browser):
    order = {"driver": "580", "ram_gib": 2048, "cpu_cores": 112}
    faults = slow(A, 3, 0.8), built_with(B, ram_bytes=1007 << 30), built_with(C, cpu_cores=None)
    rows = sheet(browser, store("run", *faults, spec=order, expected_nodes="gpu[0001-0005]", **NODE_STAGE))
    results = {name: rows[name][2] for name in ("Nodes", "Driver", "RAM", "Number of CPU cores", "burn: bf16")}
    assert list(results.values()) == ["ERROR gpu0005", "PASS", f"FAIL {B}", f"ERROR {C}", f"FAIL {A}"]
    assert "2048" in rows["RAM"][0] and "1007" in rows["RAM"][1] and "609" in rows["burn: bf16"][0]


def test_the_sheet_shows_what_was_waived_and_retested(browser):
    waiver = {"code": "pcie.width-low", "reason": "Ticket 7", "expires": "2999-01-01"}
    store("run", wrong(A, 0), narrow(B, 1), waivers=[waiver], days_ago=1, **NODE_STAGE)
    rows = sheet(browser, "run", store("retest", nodes=[A], **NODE_STAGE))
    assert (rows["pcie"][2], rows["matmul"][2]) == (f"WAIVED {B}", "PASS")
    [record] = opened(browser, "run", "retest")("#waivers")
    assert "Ticket 7" in record and "matmul" in record


def test_the_sheet_has_every_limit_and_says_what_was_not_tested_together(browser):
    limits = {"port_gbps": 400, "all_nodes_min_busbw": 100, "llm_min_mfu": 30, "memory_min_gbytes_per_s": 2000}
    rows = sheet(browser, store("one", nodes=[A], limits=limits))
    results = {name.removeprefix("limits."): row[2] for name, row in rows.items() if name.startswith("limits.")}
    assert results == {"port_gbps": "PASS", "all_nodes_min_busbw": "not checked", "llm_min_mfu": "PASS"}
    rows = sheet(browser, store("run", wrong(A, 0), days_ago=1), store("retest", nodes=[A, B, C]))
    assert "not all in one job" in rows["all-nodes"][1] and "not all in one job" not in rows["burn"][1]


def test_a_limit_on_the_sheet_has_its_own_reading_and_result(browser):
    ports = [f"mlx5_{number}" for number in range(8)]
    limits = {"ports": ports, "port_gbps": 400, "ecc": True, "power_limit_w": 650, "sm_clock_mhz": 1900, "nvlinks": 18}
    faults = [
        port(2, A, gbps=200),
        on_all_gpus("thermal", B, power_limit_w=None),
        on_all_gpus("memory-health", C, ecc=False),
    ]
    faults += [on_all_gpus("thermal", node, clock_setting_mhz=None) for node in (A, B, C, D)]
    rows = sheet(browser, store("run", *faults, limits=limits, level="passive"))
    results = [rows[f"limits.{key}"][2] for key in limits]
    assert results == ["PASS", f"FAIL {A}", f"FAIL {C}", f"ERROR {B}", "not checked", "PASS"]
    assert rows["limits.power_limit_w"][1].startswith("700 W") and rows["limits.port_gbps"][1].startswith("200 to 400")


def test_a_limit_is_not_shown_as_met_while_a_node_owes_its_check(browser):
    faults = dropped(B, "thermal"), dropped(C, "memory-health")
    rows = sheet(browser, store("run", *faults, limits={"power_limit_w": 650, "ecc": True}, level="passive"))
    assert (rows["limits.power_limit_w"][2], rows["limits.ecc"][2]) == (f"ERROR {B}", f"ERROR {C}")


def test_the_sheet_keeps_a_criterion_whose_check_was_skipped(browser):
    rows = sheet(
        browser, store("run", spec={"driver": "570"}, limits={"ecc": True}, skip="spec,memory-health", level="passive")
    )
    assert (rows["Driver"][2], rows["limits.ecc"][2]) == ("not checked", "not checked")


_BAD_CHARTS = """
const overlap = (a, b) => a.left < b.right - 1 && b.left < a.right - 1 && a.top < b.bottom - 3 && b.top < a.bottom - 3;
return [...document.querySelectorAll('figure svg')].filter(chart => {
    const boxes = [...chart.querySelectorAll('text')].map(text => text.getBoundingClientRect());
    const isEmpty = !chart.querySelector('polyline, rect, circle');
    return isEmpty || boxes.some((a, at) => boxes.slice(0, at).some(b => overlap(a, b)));
}).map(chart => chart.getAttribute('aria-label'))
"""


@pytest.mark.parametrize(
    "source", [1, 16, *sorted((DATA / "schema-1").iterdir())], ids=lambda each: Path(str(each)).name
)
def test_no_chart_is_empty_or_has_labels_over_each_other(browser, source):
    is_stored = isinstance(source, Path)
    faults = [slow(node, 3, 0.8) for node in made_up_runs.names(5)]
    opened(browser, source if is_stored else store("run", *faults, nodes=made_up_runs.names(source)))
    assert browser.execute_script(_BAD_CHARTS) == []
