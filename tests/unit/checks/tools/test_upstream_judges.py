"""The parsers and judges of nccl-tests and gpu-burn."""

import io
import json

import pytest
from helpers import CAPTURES, uuid
from hypothesis import given
from hypothesis import strategies as st
from logs import ALL_REDUCES, BURNS, WELL, burn_log, nccl_log

from gpu_probe import _parsers
from gpu_probe._checks.tools import gpu_burn, nccl_tests
from gpu_probe._model.config import Config, Limits
from gpu_probe._model.records import Gpu
from gpu_probe._model.report import verdict_of
from gpu_probe._model.task import Evidence


def lines(text):
    return io.StringIO(text, newline=None)


def gpus(count):
    return tuple(Gpu(7 - position, uuid(7 - position)) for position in range(count))


def judge_burn(text, count=0, exit_code=0):
    reading = gpu_burn.Burn(_parsers.gpu_burn.parse(lines(text)), exit_code)
    return list(gpu_burn.judge(Evidence([reading], Config(), gpus(count))))


def judge_nccl(text, count=0, exit_code=0, floor=None, cpus=64):
    reading = nccl_tests.AllReduce(_parsers.nccl_tests.parse(lines(text)), exit_code)
    config = Config(limits=Limits(nccl_min_busbw=floor))
    return list(nccl_tests.judge(Evidence([reading], config, gpus(count), cpus=cpus)))


def statuses(findings):
    return [finding.status for finding in findings]


@pytest.mark.parametrize("case", BURNS)
def test_gpu_burn(case):
    text, expected = BURNS[case]
    assert statuses(judge_burn(text, len(expected))) == expected


@pytest.mark.parametrize("case", ALL_REDUCES)
def test_nccl_tests(case):
    text, expected = ALL_REDUCES[case]
    assert statuses(judge_nccl(text, 2)) == [expected]


def test_gpu_burns_position_becomes_the_right_gpu():
    [failed] = [finding for finding in judge_burn(BURNS["faulty"][0], 2) if finding.status == "fail"]
    assert (failed.gpu.index, failed.value, failed.limit) == (6, 3, 0)


def test_a_tool_that_saw_fewer_gpus_does_not_pass_or_name_one():
    assert statuses(judge_nccl(nccl_log(ranks=2), 8)) == ["error"]
    assert statuses(judge_burn(burn_log(WELL), 2)) == ["error"]
    assert [(finding.status, finding.gpu) for finding in judge_burn(BURNS["faulty"][0], 3)] == [
        ("error", None),
        ("fail", None),
    ]


def test_clean_text_with_a_bad_exit_code_does_not_pass():
    assert statuses(judge_burn(burn_log(WELL), 1, exit_code=3)) == ["error"]
    assert statuses(judge_nccl(nccl_log(), 2, exit_code=3)) == ["error"]


def test_an_ecc_complaint_convicts_only_a_gpu_that_died_alone():
    ecc = "Failure during compute: uncorrectable ECC error encountered\n"
    dead = [(14, 0)] + [(-1, -1)] * 4
    assert statuses(judge_burn(burn_log(WELL, dead) + ecc, 2)) == ["pass", "fail"]
    assert statuses(judge_burn(burn_log(dead, dead) + ecc, 2)) == ["error", "error"]


@pytest.mark.parametrize(
    ("floor", "cpus", "status"),
    [(None, 8, "pass"), (400, 8, "pass"), (401, 8, "fail"), (401, 1, "error"), (9, 1, "pass")],
)
def test_the_floor_is_held_against_the_peak_unless_the_node_is_starved(floor, cpus, status):
    [finding] = judge_nccl(nccl_log(), 2, floor=floor, cpus=cpus)
    assert (finding.status, finding.value, finding.unit, finding.limit) == (status, 400, "GB/s", floor)


def test_one_gpu_has_no_bandwidth_to_judge():
    findings = judge_nccl(nccl_log(ranks=1), 1, floor=100)
    assert statuses(findings) == ["pass", "skip"]
    assert "no bandwidth" in findings[1].message


def test_a_missing_size_is_noticed_but_not_one_that_the_tool_dropped():
    shorter = "".join(line for line in lines(nccl_log()) if not line.startswith("  8192"))
    assert statuses(judge_nccl(shorter, 2)) == ["error"]
    reduced = shorter.replace("# Using", "# Reducing maxBytes to 5000 due to memory limitation\n# Using")
    assert statuses(judge_nccl(reduced, 2)) == ["pass"]


def test_a_known_complaint_brings_its_cure():
    [finding] = judge_nccl("gpu-07: Test CUDA failure common.cu:891 'system not yet initialized'\n", 8, exit_code=3)
    assert (finding.status, "fabricmanager" in finding.action) == ("error", True)


def test_no_cut_of_a_healthy_log_fails_and_only_the_whole_passes():
    for judge, text, whole in (
        (judge_burn, burn_log(WELL, WELL), "GPU 1: OK"),
        (judge_nccl, nccl_log(), "bandwidth    : 2"),
    ):
        for end in range(len(text)):
            expected = "pass" if whole in text[:end].rpartition("\n#")[2] else "incomplete"
            assert verdict_of(judge(text[:end], 2)) == expected, text[:end]


PIECES = [piece for text in (burn_log(WELL, WELL), nccl_log()) for piece in text.split(" ")] + ["-1", "nan", "1e999"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=60))
def test_scraps_neither_crash_nor_pass(scraps):
    text = " ".join(scraps)
    assert verdict_of(judge_burn(text, 2)) != "pass"
    assert verdict_of(judge_nccl(text, 2)) != "pass"


@pytest.mark.captures
@pytest.mark.parametrize("tool", ["gpu-burn", "nccl-tests"])
def test_every_capture(tool):
    entries = [
        entry for entry in json.loads((CAPTURES / "manifest.json").read_text()) if entry["file"].startswith(tool)
    ]
    assert {entry["file"] for entry in entries} == {f"{tool}/{path.name}" for path in (CAPTURES / tool).iterdir()}
    for entry in entries:
        text, values = (CAPTURES / entry["file"]).read_bytes().decode(), dict(entry["values"])
        if tool == "gpu-burn":
            findings = judge_burn(text, exit_code=values.pop("exit_code", 0))
            names = ("reported", "procd", "last_gflops", "max_errors", "max_temp")
            found = {
                "gpus": [
                    dict(zip(names, (g.reported, g.products, g.gflops, g.max_errors, g.max_temperature_c), strict=True))
                    for g in _parsers.gpu_burn.parse(lines(text)).gpus
                ]
            }
        else:
            findings, log = judge_nccl(text), _parsers.nccl_tests.parse(lines(text))
            found = {
                "ranks": len(log.hosts),
                "hosts": len(set(log.hosts)),
                "rows": len(log.rows),
                "avg_busbw": log.average_busbw,
                "peak_busbw": log.peak_busbw,
                "wrong": log.wrong,
                "out_of_bounds": log.out_of_bounds,
                "validated": log.checked if log.rows else None,
            }
        assert verdict_of(findings) in entry["verdicts"], entry["file"]
        assert {name: found[name] for name in values} == values, entry["file"]
