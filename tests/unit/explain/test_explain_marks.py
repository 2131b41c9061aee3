"""Prefixes that are no host names, excerpts of `nvidia-smi -q`, and lines that someone has marked."""

import re

import pytest
from logs import WELL, burn_log, nccl_log
from saved import LOGS, alarms, each_line, findings, problems, query, smi, two_gpus, verdict

ECC = "CUDA error: uncorrectable ECC error encountered"
UNCORRECTABLE = ("fail", "memory-health.ecc-uncorrectable")
OLD_ERRORS = smi("q.txt", (r"(?s)(Aggregate\n.*?DRAM Uncorrectable +: )0", r"\g<1>5"))

MARKS = [
    *("{}   <--- here", "{}<---", "{}  <== look", "{} <<<<", "{}  ← this", "{} !!!", "{}  # was 0 on Monday"),
    *("{}  // bad", "**{}**", "`{}`", ">>> {}", ">>>{}", "--> {}", "=> {}", "* {}", "→ {}", ">>> {} <<<"),
]
# Name: a log, and a pattern that finds the line with its fault.
FAULTS = {
    "-q": (query(DRAM_Uncorrectable=3), r"DRAM Uncorrectable +: 3"),
    "-q, a flag": (query(Remapping_Failure_Occurred="Yes"), "Occurred +: Yes"),
    "-q -x": (LOGS["-q -x, ECC"][0], "parity>1"),
    "table": (LOGS["table, ECC"][0], r" 2 \|$"),
    "csv": ("index, ecc.errors.uncorrected.volatile.total\n0, 0\n1, 2\n", "1, 2"),
    "gpu-burn": (burn_log(WELL, WELL, said=["OK", "FAULTY"]), "FAULTY"),
    "nccl-tests": (nccl_log(last_check="3"), "  3$"),
    "kernel": (LOGS["Xid 119"][0], "Xid"),
}


def marked(text, pattern, mark):
    return "\n".join(mark.format(line) if re.search(pattern, line) else line for line in text.split("\n"))


def grep(text, pattern, after=0, prefix=""):
    """`prefix` may use the line's number, and the sign that grep puts after it."""
    lines, kept, last = text.splitlines(), [], None
    hits = {at for at, line in enumerate(lines) if re.search(pattern, line)}
    for at in sorted({hit + step for hit in hits for step in range(after + 1)} & set(range(len(lines)))):
        kept += ["--"] * bool(after and last is not None and at > last + 1)
        kept.append(prefix.format(number=at + 1, sign=":" if at in hits else "-") + lines[at])
        last = at
    return "\n".join([*kept, ""])


def fails(content):
    return [problem for problem in problems(content) if problem[0] == "fail"]


@pytest.mark.parametrize(
    "prefix",
    [
        *("torch.AcceleratorError", "torch.distributed.DistBackendError", "c10.Error", "cupy.CUDARuntimeError"),
        *("urllib3.exceptions.ReadTimeout", "H5Error", "error", "fatal", "warning", "stderr", "E0512", "rank3"),
        *("srun", "python3.11", "fit.py", "trainer", "GPU3", "step4100", "torchtitan.train", "[12.5] mlx5_core"),
    ],
)
def test_a_prefix_that_is_no_host_is_not_blamed(prefix):
    assert [finding.node for finding in alarms(f"step 1\n{prefix}: {ECC}\n")] == [None]


@pytest.mark.parametrize(
    "host", ["gpu07", "DGX-03", "10.0.0.5", "n1.example.org", "atlas", "gpu_01", "error-lab1", "slurm01"]
)
@pytest.mark.parametrize("rest", ["", "torch.AcceleratorError: ", "[rank3]: RuntimeError: ", "trainer: "])
def test_a_host_before_other_prefixes_is_still_named(host, rest):
    assert [finding.node for finding in alarms(f"{host}: step 1\n{host}: {rest}{ECC}\n")] == [host]


def test_a_log_level_before_a_table_is_no_host():
    assert [finding.node for finding in alarms(each_line("info: ")(LOGS["table, ECC"][0]))] == [None]


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("name", FAULTS)
def test_a_marked_line_keeps_its_fault(name, mark):
    text, pattern = FAULTS[name]
    assert problems(marked(text, pattern, mark)) == problems(text)


@pytest.mark.parametrize("mark", ["+{}", "-{}", "{} (was 0)", "{}  from grep -i ecc", "(me)    {}"])
def test_a_line_of_the_query_keeps_its_fault_under_any_remark(mark):
    assert fails(marked(*FAULTS["-q"], mark)) == [UNCORRECTABLE]


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("pattern", ["DRAM Uncorrectable", "Aggregate$", "Recovery Action", "Current Temp", "16x"])
def test_a_marked_healthy_line_stays_healthy(pattern, mark):
    assert problems(marked(OLD_ERRORS, pattern, mark)) == []


PREFIXES = ["", "{number}{sign}", "logs/n7.txt{sign}", "n7.log{sign}{number}{sign}", "n7{sign}", "{number:6}\t"]
SEARCHES = [("ECC Errors", 12), ("Volatile", 5), ("Uncorrectable", 0), ("DRAM Unc", 0), ("DRAM Corr", 1)]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(("pattern", "after"), SEARCHES)
def test_an_excerpt_keeps_a_recent_ecc_error(pattern, after, prefix):
    both = two_gpus(query(DRAM_Uncorrectable=3), query())
    assert fails(grep(both, pattern, after, prefix)) == [UNCORRECTABLE]


@pytest.mark.parametrize("prefix", PREFIXES)
@pytest.mark.parametrize(("pattern", "after"), [*SEARCHES, ("Aggregate$", 6)])
def test_an_excerpt_does_not_fail_on_errors_from_before_the_last_reset(pattern, after, prefix):
    assert fails(grep(two_gpus(OLD_ERRORS, OLD_ERRORS), pattern, after, prefix)) == []


def test_a_dump_that_starts_among_the_aggregate_counts_does_not_fail():
    assert fails(OLD_ERRORS.partition("Aggregate\n")[2]) == []


def test_a_count_with_no_heading_at_all_fails():
    assert fails("DRAM Uncorrectable : 7\n") == [UNCORRECTABLE]


@pytest.mark.parametrize(
    ("name", "pattern", "after", "code"),
    [
        ("-q, remap pending", "Remapped Rows", 6, "memory-health.remap-pending"),
        ("-q, remap pending", "Pending", 0, "memory-health.remap-pending"),
        ("-q, recovery", "Recovery Action", 0, "memory-health.recovery-asked"),
        ("-q, power brake", "Slowdown", 0, "thermal.power-brake"),
        ("-q, narrow", "Link Width", 2, "pcie.width-low"),
        ("-q, no fabric", "Fabric$", 2, "nvlink.fabric-not-joined"),
    ],
)
def test_the_next_gpu_of_an_excerpt_does_not_hide_a_fault(name, pattern, after, code):
    assert code in {each.code for each in alarms(grep(two_gpus(LOGS[name][0], query()), pattern, after))}


def test_grep_over_files_names_the_file():
    excerpt = "".join(
        grep(text, "DRAM Unc", prefix=f"{name}.txt:") for name, text in (("a", query()), ("b", FAULTS["-q"][0]))
    )
    assert [finding.node for finding in alarms(excerpt) if finding.status == "fail"] == ["file b.txt"]


@pytest.mark.parametrize(
    "content",
    [
        grep(query(), "DRAM Corr"),
        grep(query(), "ECC Errors", 12),
        query().partition("DRAM Uncorrectable")[0],
        query(DRAM_Uncorrectable="seven"),
    ],
    ids=["one key", "one section", "cut", "unreadable"],
)
def test_nothing_passes_on_output_that_lacks_readings(content):
    assert [finding.check for finding in findings(content) if finding.status == "pass"] == []


def test_the_whole_dump_of_one_gpu_among_several_still_lists_its_passes():
    one_of_two = two_gpus(query(), query()).rpartition("GPU 00000000:00:07.0")[0]
    assert "memory-health.ok" in {finding.code for finding in findings(one_of_two)}


def test_nccl_tests_verdict_behind_an_unknown_prefix_is_not_taken_for_a_comment():
    assert verdict(query() + "(worker) # Out of bounds values : 8 FAILED\n") != "pass"
