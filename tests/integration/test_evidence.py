"""The figures as CSV, the full text, and what is stored."""

import csv
import io
from pathlib import Path

import made_up_runs
import pytest
from helpers import REPO, config
from made_up_runs import readings
from record_faults import on, raising
from stored_runs import NODE_STAGE, A, B, command, report, slow, store, wrong

from gpu_probe._report import as_csv


def rows(*arguments):
    return list(csv.DictReader(io.StringIO(command("report", *arguments, "--format=csv").stdout)))


def test_the_csv_has_every_figure_with_its_limit():
    result, table = report(store("run", slow(B, 3, 0.8))), rows("run")
    figures = [(f["node"] or "", f["check"], f["value"]) for f in result.findings if f["value"] is not None]
    in_table = [(row["node"], row["check"], float(row["value"])) for row in table if row["value"] and row["status"]]
    assert in_table == figures and len(table) - len(figures) >= len(result.report["links"]) > 0
    [row] = (row for row in table if row["status"] == "fail")
    assert (row["node"], row["gpu"], row["key"], row["code"]) == (B, "3", "burn", "speed.low")
    assert float(row["value"]) < float(row["limit"]) < float(row["expected"])


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", ' "=1', "a;=1", "a\n=1"])
def test_no_cell_is_a_formula_with_either_separator(text):
    written = b"".join(as_csv.table([[text, -1.5]])).decode()
    [[cell, number]] = csv.reader(io.StringIO(written))
    assert number == "-1.5" and not any(piece.lstrip(' "').startswith(tuple("=+-@")) for piece in cell.split(";"))


def test_the_keys_of_all_speeds_are_in_the_manual():
    manual = (REPO / "docs/reports.md").read_text()
    keys = {row["key"] for row in rows(store("run")) if row["speed"]}
    assert len(keys) > 12 and [key for key in keys if f"`{key}`" not in manual] == []


def test_one_problem_on_64_nodes_is_one_entry():
    store("run", raising("matmul", "RuntimeError: no kernel image"), nodes=made_up_runs.names(64), gpus=8, **NODE_STAGE)
    for options in ([], ["--full"]):
        lines = command("report", "run", *options).stdout.splitlines()
        assert [line for line in lines if line.startswith("ERROR matmul")] == [
            "ERROR matmul on gpu[0001-0064], 512 GPUs"
        ]


def test_the_stored_text_is_the_full_one_and_has_every_message():
    store("run", *(wrong(A, gpu, f"example-{gpu}") for gpu in range(3)), **NODE_STAGE)
    command("report", "run", "--store")
    text = Path("run/report.txt").read_text()
    assert text == command("report", "run", "--full").stdout and " ..." not in text
    assert all(f"example-{gpu}" in text for gpu in range(3))


def test_a_format_that_cannot_be_rendered_does_not_cost_the_others(monkeypatch):
    command("report", store("run", level="passive"), "--store")
    monkeypatch.setattr("gpu_probe._report.as_html.render", lambda *_: 1 / 0)
    assert command("report", "run", "--store", config("spec.gpu_count = 4")).returncode == 1
    assert sorted(path.name for path in Path("run").glob("*report*")) == ["report.json", "report.txt"]
    assert Path("run/report.txt").read_text().startswith("FAIL")


def test_differences_of_different_kinds_each_keep_their_message():
    def trait(at, name, value):
        return on(at)(lambda lines: [each["traits"].update({name: value}) for each in readings(lines, "drift")])

    store("run", trait(A, "VBIOS", "96.00.11"), trait(B, "kernel", "5.4.0-odd"), level="passive")
    text = command("report", "run").stdout
    assert "96.00.11" in text and "5.4.0-odd" in text
