"""Every query of the Grafana dashboard, on a real Prometheus that scrapes a real node_exporter."""

import contextlib
import json
import re
import socket
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from helpers import wait_for
from stored_runs import NODE_STAGE, A, B, C, D, command, slow, store

from gpu_probe._store.run_folder import RunFolder

pytestmark = pytest.mark.prometheus
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@pytest.fixture
def query():
    Path("metrics").mkdir()
    exporter, server = free_address(), free_address()
    job = {"job_name": "node", "scrape_interval": "1s", "static_configs": [{"targets": [exporter]}]}
    Path("prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    textfile = "--collector.disable-defaults", "--collector.textfile", "--collector.textfile.directory=metrics"
    commands = [
        ["prometheus-node-exporter", *textfile, f"--web.listen-address={exporter}"],
        ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={server}"],
    ]

    def ask(expression):
        url = f"http://{server}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"
        with contextlib.suppress(OSError), _DIRECT.open(url) as answer:
            return [(each["metric"], float(each["value"][1])) for each in json.load(answer)["data"]["result"]]

    processes = [subprocess.Popen(each) for each in commands]
    yield ask
    for process in processes:
        process.kill()
        process.wait()


def test_every_panel_and_variable_shows_the_fleet(query):
    for days_ago in range(9, 0, -1):
        share = {1: 0.8, 2: 0.8, 3: 0.8}.get(days_ago, 1)
        store(f"results/{days_ago}", slow(B, 3, share), days_ago=days_ago, **NODE_STAGE)
    latest = store("results/0", slow(B, 3, 0.8), nodes=[A, B, C], expected_nodes="gpu[0001-0004]", **NODE_STAGE)
    RunFolder(latest).current().store_drained({D: "gpu-probe: pcie failed"})
    command("report", latest, "--format=prometheus", "--output=metrics/run.prom")
    command("history", "results", "--format=prometheus", "--output=metrics/history.prom")
    wait_for(lambda: query("gpu_probe_verdict") and query("gpu_probe_failed_runs"))
    assert [value for _, value in query("node_textfile_scrape_error")] == [0]

    dashboard = json.loads(command("template", "dashboard").stdout)
    chosen = {"level": "quick", "key": "burn", "node": ".*"}

    def ask(expression):
        return query(re.sub(r"\$(\w+)", lambda variable: chosen[variable[1]], expression))

    offered = {}
    for variable in (each for each in dashboard["templating"]["list"] if each["type"] == "query"):
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        offered[variable["name"]] = {labels[label] for labels, _ in ask(series)}
    assert (offered["level"], offered["node"]) == ({"quick"}, {A, B, C, D}) and {"burn", "memory"} <= offered["key"]

    shown = {panel["title"]: ask(target["expr"]) for panel in dashboard["panels"] for target in panel["targets"]}
    assert [title for title, series in shown.items() if not series] == []

    def first(title, *names):
        labels, value = min(shown[title], key=lambda each: each[1])
        return *(labels[name] for name in names), value

    assert first("Verdict", "verdict") == ("fail", 1)
    assert {labels["state"]: n for labels, n in shown["Nodes by state"]} == {"pass": 2, "bad": 1, "awaiting-repair": 1}
    assert first("$key: speed against its reference", "node", "gpu") == (B, "3", pytest.approx(0.8, abs=0.02))
    assert first("$key: closest to the limit", "node", "gpu")[:2] == (B, "3")
    assert (first("Awaiting repair", "node")[0], first("Repeat offenders", "node")) == (D, (B, 4))
