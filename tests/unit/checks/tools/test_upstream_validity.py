"""Figures of nccl-tests and gpu-burn that cannot be true, in saved output and in stored readings."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import DATA
from logs import WELL, burn_log, nccl_log, sweep
from saved import alarms, findings, problems
from stored_runs import report

IMPOSSIBLE = ("error", "reading.impossible")
FIGURES = ["0.00", "-3.50", "nan", "-nan", "inf", "9e+11"]
ALGBW, BUSBW, WRONG, IN_PLACE_BUSBW = 6, 7, 8, 11


def with_cells(text, row, cells):
    lines = text.splitlines()
    at = [at for at, line in enumerate(lines) if "float" in line][row]
    lines[at] = "  ".join(cells.get(column, cell) for column, cell in enumerate(lines[at].split()))
    return "\n".join(lines)


def with_rate(text, products, rate):
    return text.replace(f" - {products} (50000 ", f" - {products} ({rate} ")


@pytest.mark.parametrize("figure", FIGURES)
@pytest.mark.parametrize("columns", [[BUSBW], [IN_PLACE_BUSBW], [BUSBW, IN_PLACE_BUSBW]])
@pytest.mark.parametrize("row", [-1, -4])
def test_an_impossible_bandwidth_in_any_cell_is_an_error(figure, columns, row):
    assert problems(with_cells(sweep(360), row, dict.fromkeys(columns, figure))) == [IMPOSSIBLE]


@pytest.mark.parametrize("cells", [{5: "-1.0"}, {5: "nan"}, {ALGBW: "inf"}, {WRONG: "-1"}, {BUSBW: "nan"}])
def test_other_impossible_cells_count_even_at_a_tiny_size(cells):
    assert problems(with_cells(sweep(360), 0, cells)) == [IMPOSSIBLE]


@pytest.mark.parametrize("figure", ["nan", "-1", "1e+09"])
def test_an_impossible_average_is_an_error(figure):
    assert problems(sweep(360).replace(": 5.5", f": {figure}")) == [IMPOSSIBLE]


@pytest.mark.parametrize("largest", [8192, 2**27])
def test_a_table_of_zeros_is_an_error(largest):
    assert problems(sweep(1e-9, largest=largest)) == [IMPOSSIBLE]


def test_nothing_passes_beside_an_impossible_bandwidth():
    assert {finding.status for finding in findings(with_cells(sweep(360), -2, {BUSBW: "nan"}))} == {"error"}


@pytest.mark.parametrize("figure", FIGURES)
def test_wrong_values_count_beside_an_impossible_bandwidth(figure):
    log = with_cells(sweep(360), -1, {5: figure, BUSBW: figure, WRONG: "4"})
    assert problems(log) == [("fail", "nccl-tests.wrong-values"), IMPOSSIBLE]


def test_zeros_at_tiny_sizes_are_possible():
    assert problems(sweep(360, largest=64)) == [("warn", "nccl-tests.sizes-too-small")]


def test_one_rank_may_print_zero_and_nan():
    log = with_cells(sweep(360, ranks=1), -1, {9: "0.00", 10: "inf", IN_PLACE_BUSBW: "-nan"})
    assert problems(log) == [("warn", "nccl-tests.one-rank")]


@pytest.mark.parametrize("rate", ["0", "-5", "nan", "inf", "900000000000"])
@pytest.mark.parametrize("products", [14, 42, 70])
def test_an_impossible_rate_of_any_batch_is_an_error_of_that_gpu(rate, products):
    [finding] = alarms(with_rate(burn_log(WELL, WELL), products, rate))
    assert (finding.status, finding.code) == IMPOSSIBLE
    assert finding.gpu.index == 1


def test_a_gpu_with_an_impossible_rate_does_not_pass():
    found = findings(with_rate(burn_log(WELL, WELL), 42, "0"))
    assert {finding.gpu.index for finding in found if finding.status == "pass"} == {0}


def test_gpu_burn_has_no_rate_before_its_first_batch():
    assert problems(with_rate(burn_log(WELL, [(0, 0), *WELL[:4]]), 0, "0")) == []


def test_wrong_results_count_beside_an_impossible_rate():
    log = with_rate(burn_log(WELL, [(products, 3) for products, _ in WELL]), 42, "nan")
    assert sorted(problems(log)) == [IMPOSSIBLE, ("fail", "gpu-burn.wrong-values")]


def test_the_fixture_with_small_sizes_is_possible():
    assert problems(nccl_log()) == []


def stored_codes(check, part, **fields):
    """Changes one node's reading in a run that version 0.1 stored, and returns the codes of that check."""
    shutil.copytree(DATA / "schema-1/batch-fail", "run")
    [path] = Path("run").glob("*/node.node3.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record in records:
        if (record["kind"], record.get("check")) == ("reading", check):
            output = record["data"]["output"]
            for gpu in output.get("gpus", ()):  # That run's gpu-burn found a fault.
                gpu.update(max_errors=0, reported="OK")
            record["data"]["exit_code"] = 0
            (output[part][-1] if part else output).update(fields)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return {each["code"] for each in report("run").alarms if (each["check"], each["node"]) == (check, "node3")}


@pytest.mark.parametrize(
    ("check", "part", "fields"),
    [
        *(("nccl-tests", "rows", {"busbw": value}) for value in (None, 0, -1, 1e9)),
        *(("nccl-tests", "rows", fields) for fields in ({"wrong": -1}, {"size_bytes": -1}, {"size_bytes": None})),
        *(("nccl-tests", None, fields) for fields in ({"out_of_bounds": -1}, {"average_busbw": -1})),
        *(("gpu-burn", "gpus", {"gflops": value}) for value in (None, 0, -1, 1e15)),
        *(("gpu-burn", "gpus", {"rates": [5e4, value, 5e4, 5e4]}) for value in (None, 0, -1, 1e15)),
        *(("gpu-burn", "gpus", {name: -1}) for name in ("products", "max_errors", "last_batch_percent")),
    ],
)
def test_an_impossible_stored_reading_is_an_error(check, part, fields):
    assert stored_codes(check, part, **fields) == {"reading.impossible"}


@pytest.mark.parametrize(
    ("check", "part", "fields"),
    [
        ("nccl-tests", "rows", {"wrong": 3, "busbw": -1}),
        ("nccl-tests", "rows", {"wrong": 3, "size_bytes": -1}),
        ("gpu-burn", "gpus", {"max_errors": 3, "rates": [None]}),
        ("gpu-burn", "gpus", {"max_errors": 3, "products": -1}),
    ],
)
def test_stored_wrong_values_count_beside_it(check, part, fields):
    assert stored_codes(check, part, **fields) == {"reading.impossible", f"{check}.wrong-values"}


@pytest.mark.parametrize("check", ["nccl-tests", "gpu-burn"])
def test_a_healthy_reading_in_the_old_layout_has_no_alarm(check):
    assert stored_codes(check, None) == set()
