"""`template config --from` turns an accepted run into a spec and limits."""

from pathlib import Path

import pytest
from helpers import DATA, config
from record_faults import built_with, nics, other_model
from stored_runs import NODE_STAGE, A, B, C, D, all_slow, command, hosts, lose, report, slow, store, wrong

from gpu_probe._model.config import Config
from gpu_probe._model.overrides import overlay, read_file


def learned(*arguments):
    result = command("template", "config", "--from", *arguments)
    assert result.returncode == 0, result.stderr
    return config(result.stdout)


def settings(option):
    return overlay(Config(), read_file(Path(option.partition("=")[2])))


def test_the_accepted_run_passes_its_own_config_and_a_changed_cluster_does_not():
    site = learned(store("accepted"))
    assert report("accepted", site).verdict == "pass"
    assert report(store("usual", all_slow(0.98), **NODE_STAGE), site).verdict == "pass"
    later = store("later", all_slow(0.92), built_with(hcas=nics(8, firmware="28.44.1")), **NODE_STAGE)
    assert report(later).verdict == "pass"
    assert {finding["check"] for finding in report(later, site).problems} == {"burn", "spec"}


def test_a_wider_spread_gives_a_wider_margin():
    spread = [slow(node, gpu, 0.97 + gpu * 0.008) for node in (A, B, C, D) for gpu in range(8)]
    floors = [
        settings(learned(store(name, *changes, **NODE_STAGE))).limits.burn_min_tflops
        for name, changes in {"narrow": [], "wide": spread}.items()
    ]
    assert 590 < floors[1] < floors[0] - 10 and floors[0] == pytest.approx(0.95 * 678, rel=0.01)


def test_each_kind_of_node_becomes_a_group():
    site = learned(store("run", other_model("NVIDIA H200", C, D), level="passive"))
    assert {(group.nodes, *group.spec.gpu_model) for group in settings(site).groups} == {
        ("gpu[0001-0002]", "NVIDIA H100 80GB HBM3"),
        ("gpu[0003-0004]", "NVIDIA H200"),
    }
    assert hosts(store("swapped", other_model("NVIDIA H200", B, C, D), level="passive"), site)[0] == B


def test_nothing_is_learned_from_a_node_that_did_not_pass():
    lose(store("run", wrong(A, 0), built_with(A, cpu_cores=8), **NODE_STAGE), B)
    for options in ([], [f"--exclude={A}"], [f"--exclude={B}"]):
        result = command("template", "config", "--from", "run", *options)
        assert (result.returncode, result.stdout) == (2, "")
    assert settings(learned("run", f"--exclude={A},{B}")).spec.cpu_cores == 112


def test_a_repaired_node_counts_as_it_is_now():
    store("run", built_with(A, cpu_cores=56), level="passive", spec={"cpu_cores": 112}, days_ago=1)
    site = settings(learned("run", store("retest", level="passive", nodes=[A])))
    assert (site.spec.cpu_cores, site.groups) == (112, ())


def test_a_slow_gpu_with_a_warning_does_not_lower_the_floor():
    assert settings(learned(store("run", slow(A, 0, 0.92), **NODE_STAGE))).limits.burn_min_tflops > 640


def test_a_run_of_the_first_release_teaches_what_it_has():
    assert settings(learned(DATA / "schema-1/h200-pass")).spec.gpu_model == ("NVIDIA H200",)
    assert command("template", "config", "--from", DATA / "schema-1/rehearsal-pass").returncode == 2
