"""Which nodes a retest takes, with which settings, and which of them go back into service."""

from pathlib import Path

import pytest
from made_up_runs import names
from record_faults import other_board
from stored_runs import NODE_STAGE, A, B, C, D, E, edited, lose, narrow, store, wrong

from gpu_probe import _library
from gpu_probe._model.config import Config
from gpu_probe._model.errors import UsageError
from gpu_probe._model.overrides import overlay, read_file
from gpu_probe._model.records import Finding
from gpu_probe._repair import reasons, resuming, retest_nodes, retest_settings
from gpu_probe._report import repeat
from gpu_probe._slurm.scontrol import NodeState
from gpu_probe._store.run_folder import RunFolder

OURS = "gpu-probe: pcie failed on GPU 1: narrow"
FIVE = names(5)


def node(state="idle", reason="", partitions=("gpu*",)):
    return NodeState(state, reason, 0, True, dict.fromkeys(partitions))


def unread_log(name, lines):
    lines[:] = [line for line in lines if (line["kind"], line.get("check")) != ("reading", "kernel-log")]
    for outcome in (line for line in lines if line.get("check") == "kernel-log"):
        outcome.update(state="skipped", detail="no permission")


def judged(*folders):
    return _library.judge_stored(folders)[0]


def choose(report, named=None, reservations=None, **states):
    return retest_nodes.choose(report, {name: states.get(name, node()) for name in FIVE}, reservations or {}, named)


def test_the_nodes_that_are_not_good_get_two_partners_of_their_kind_that_are_free():
    folder = store("run", narrow(A, 1), other_board(B), nodes=FIVE, level="passive")
    chosen = choose(judged(folder), **{A: node("drained", OURS), C: node("allocated")})
    assert (chosen.targets, list(chosen.drained), chosen.partners, chosen.partition) == ([A], [A], [D, E], "gpu")


def test_a_node_that_passed_and_was_drained_later_is_retested_and_is_no_partner():
    folder = store("run", nodes=FIVE, level="passive")
    lose(folder, B)
    chosen = choose(judged(folder), **{A: node("draining", OURS), C: node("reserved"), D: node("down*", "dead")})
    assert (chosen.targets, chosen.partners) == ([A, B], [E])


def test_a_node_that_a_person_drained_or_that_is_unreachable_is_left_out_unless_named():
    report = judged(store("run", narrow(A, 1), narrow(B, 1), nodes=FIVE, level="passive"))
    states = {A: node("drained", "hands inside"), B: node("down*", OURS)}
    assert (choose(report, **states).targets, list(choose(report, **states).left_out)) == ((), [A, B])
    assert choose(report, [A, B], **states).targets == [A]


def test_reserved_nodes_are_no_partners_and_are_retested_only_by_name():
    report = judged(store("run", narrow(A, 1), narrow(B, 1), nodes=FIVE, level="passive"))
    reservations = {"team": [A, C], "gpu-probe-retest-1": [B]}
    assert choose(report, None, reservations).targets == ()
    chosen = choose(report, [A, B], reservations)
    assert (chosen.targets, chosen.partners) == ([A], [D, E])


@pytest.mark.parametrize(
    ("check", "then", "now", "may_resume"),
    [
        ("pcie", {"limits": {"pcie_width": 16}}, {}, False),
        ("pcie", {"limits": {"pcie_width": 16}}, {"limits": {"pcie_width": 16, "ecc": True}}, True),
        ("pcie", {}, {"limits": {"pcie_width": 16}}, True),
        ("network", {"limits": {"ports": "mlx5_0"}}, {"limits": {"ports": "mlx5_1"}}, False),
        ("inventory", {"gpus_per_node": 8}, {}, False),
        ("fs", {"checks": {"fs": {"command": "false"}}}, {"checks": {"fs": {"command": "true"}}}, False),
        ("fs", {"checks": {"fs": {"command": "x"}}}, {"checks": {"fs": {"command": "x", "timeout": 5}}}, True),
    ],
)
def test_a_node_is_not_resumed_under_other_settings_than_it_failed(check, then, now, may_resume):
    reason = reasons.for_finding(Finding("fail", "x" * 300, check=check), overlay(Config(), then), False)
    assert (resuming.beyond_reach(A, reason, overlay(Config(), now), (check,)) is None) == may_resume


def test_nodes_that_share_no_partition_or_are_unknown_are_refused():
    report = judged(store("run", narrow(A, 1), narrow(B, 1), nodes=FIVE, level="passive"))
    for named in (None, ["ALL"]):
        with pytest.raises(UsageError):
            choose(report, named, **{A: node(partitions=["a"])})


def settings_for(given=None, **stored):
    folder = store("run", level="passive")
    manifest = _library.plan(overlay(Config(), stored), folder, [A]).manifest
    return retest_settings.config_for(manifest, manifest.config, overlay(Config(), given or {}))


def test_the_settings_reach_the_retest_whole():
    waiver = {"code": "pcie.width-low", "gpu": 3, "reason": 'a "ticket" \U0001f600\n\x7f\\', "expires": "2999-01-01"}
    stored = {
        **{"level": "deep", "duration": "2h", "skip": "gpu-burn", "gpus_per_node": 8, "strict": True},
        "waivers": [waiver],
        "limits": {"rail_min_gbytes_per_s": 40.5, "ports": ["mlx5_0:1"], "ecc": False},
        "fabric": {"transport": "tcp"},
        "drain": {"failures": False},
    }
    config = settings_for(**stored, expected_nodes="gpu[1-9]")
    Path("retest.toml").write_text(repeat.as_config_file(config))
    assert overlay(Config(), read_file(Path("retest.toml"))) == overlay(Config(), stored)
    assert retest_settings.minutes_for(config) > 120 + 30


@pytest.mark.parametrize("stored", [{"checks": {"mine": {"command": "touch sprung"}}}, {"packages": ["antigravity"]}])
def test_what_would_be_executed_must_be_named_again(stored):
    with pytest.raises(UsageError):
        settings_for(**stored)
    assert settings_for(stored, **stored) == overlay(Config(), stored)


def test_the_operators_command_replaces_the_stored_one_and_adds_none():
    given = {"checks": {"mine": {"command": "true"}, "other": {"command": "true"}}}
    assert settings_for(given, checks={"mine": {"command": "touch sprung"}}).checks == {"mine": {"command": "true"}}


def test_a_sweep_is_repeated_without_the_later_stages():
    manifest = _library.plan(Config(), Path("sweep"), [A], ["node"]).manifest
    config = retest_settings.config_for(manifest, manifest.config, Config())
    assert _library.plan(config, Path("retest"), [A]).manifest.checks == manifest.checks


def test_parallel_groups_shrink_to_the_retest():
    config = overlay(Config(), {"fabric": {"tensor_model_parallel_size": 8, "pipeline_model_parallel_size": 16}})
    fabric = retest_settings.with_groups_that_fit(config, 32).fabric
    assert (fabric.tensor_model_parallel_size, fabric.pipeline_model_parallel_size) == (8, 4)


@pytest.mark.parametrize(
    ("reason", "may_resume"),
    [
        (OURS, True),
        ("gpu-probe: burn failed: slow [level quick, burn 10 s]", True),
        ("gpu-probe: kernel-log reported xid.48 on GPU 1: ECC", True),
        ("gpu-probe: burn failed: slow [level quick, burn 600 s]", False),
        ("gpu-probe: burn failed: slow [level deep, burn 10 s]", False),
        ("gpu-probe: links failed: slow", False),
        ("gpu-probe: scratch-mounted failed: no", False),
        ("gpu-probe: see ticket 7", False),
        ("bad pcie, says gpu-probe: pcie failed", False),
    ],
)
def test_a_retest_must_be_able_to_show_the_fault_for_which_the_node_was_drained(reason, may_resume):
    manifest = RunFolder(store("run", **NODE_STAGE)).current().manifest
    assert (resuming.beyond_reach(A, reason, manifest.config, manifest.checks) is None) == may_resume


@pytest.mark.parametrize(
    ("change", "reason", "passed"),
    [
        (narrow(B, 1), OURS, True),
        (narrow(A, 1), OURS, False),
        (wrong(A, 2), OURS, False),
        (edited(A, "memory-health", 0, ecc=False), OURS, True),
        (edited(A, "memory-health", 0, ecc=False), "gpu-probe: memory-health reported memory-health.ecc-off: x", False),
        (edited(A, "memory-health", 0, ecc=False), "gpu-probe: memory-health failed: x", False),
        (edited(A, "memory-health", 0, ecc=False), f"{OURS}, and the code is listed", False),
        (unread_log, "gpu-probe: kernel-log failed: a DIMM", False),
        (unread_log, "gpu-probe: kernel-log reported xid.48: x", True),
        (narrow(B, 1), "gpu-probe: gpu-burn failed: x", False),
    ],
)
def test_only_a_node_that_passed_is_resumed(change, reason, passed):
    first = store("run", narrow(A, 1), days_ago=1, **NODE_STAGE)
    retest = store("retest", change, nodes=[A, B, C], **NODE_STAGE)
    config = overlay(Config(), {"drain": {"codes": ["memory-health.ecc-off"] * ("listed" in reason)}})
    assert (resuming.not_passed(A, reason, judged(first, retest), judged(retest), config) is None) == passed
