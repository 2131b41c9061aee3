"""Settings across releases: the old names of limits, and manifests that a later release wrote."""

import json
from pathlib import Path

import pytest
from helpers import config
from stored_runs import NODE_STAGE, A, codes, command, report, store, wrong

from gpu_probe._model.config import Config
from gpu_probe._model.overrides import overlay


def stored_by_a_later_release(change, *faults, **settings):
    store("run", *faults, **NODE_STAGE | settings)
    manifest = json.loads(Path("run/manifest.json").read_text())
    change(manifest["config"])
    Path("run/manifest.json").write_text(json.dumps(manifest))
    return report("run")


@pytest.mark.parametrize("limit", ["memory", "transfer", "rail"])
def test_a_limit_in_gbytes_per_s_keeps_its_old_name_too(limit):
    old, new = f"{limit}_min_gbps", f"{limit}_min_gbytes_per_s"
    by_old, by_new = (overlay(Config(), {"limits": {name: 12}}) for name in (old, new))
    assert by_old == by_new
    assert getattr(by_old.limits, new) == 12
    store("run", limits={new: 12}, **NODE_STAGE)
    assert json.loads(Path("run/manifest.json").read_text())["config"]["limits"][old] == 12
    assert command("report", "run", config(f"[limits]\n{old} = 1\n{new} = 2")).returncode == 2


def test_unknown_settings_are_listed_and_the_faults_still_found():
    def add(settings):
        settings["drain"] = {"states": ["fail"]}
        settings["limits"]["sm_min_tflops"] = 3
        settings["checks"] = {"lustre": {"command": "true", "retries": 2}}

    result = stored_by_a_later_release(add, wrong(A, 1))
    assert codes(result) == {("fail", "matmul.wrong-values")}
    [note] = result.having(code="run.unknown-settings")
    assert "drain" in note["message"]
    assert "checks.lustre.retries" in note["message"]
    assert "limits.sm_min_tflops" in note["message"]


@pytest.mark.parametrize(("section", "key"), [(None, "level"), ("train", "data")])
def test_so_is_an_unknown_choice_for_a_known_setting(section, key):
    def choose(settings):
        settings.get(section, settings)[key] = "later"

    result = stored_by_a_later_release(choose, wrong(A, 1))
    assert codes(result) == {("fail", "matmul.wrong-values")}
    [note] = result.having(code="run.unknown-settings")
    assert key in note["message"]


def test_a_retest_at_an_unknown_level_clears_no_load_check():
    store("first", wrong(A, 1), days_ago=1, **NODE_STAGE)
    stored_by_a_later_release(lambda settings: settings.update(level="later"))
    assert report("first", "run").code == 1


def test_an_unknown_device_is_not_guessed():
    store("run", device="cpu", **NODE_STAGE)
    Path("run/manifest.json").write_text(Path("run/manifest.json").read_text().replace('"cpu"', '"later"'))
    assert command("report", "run").returncode == 2


def test_a_waiver_with_an_unknown_setting_waives_nothing_as_the_setting_may_narrow_it():
    waiver = {"check": "matmul", "reason": "known", "expires": "2999-01-01"}
    result = stored_by_a_later_release(lambda stored: stored["waivers"][0].update(sm=7), wrong(A, 1), waivers=[waiver])
    assert result.code == 1


def test_an_unknown_key_in_a_config_file_stays_an_error():
    store("run", **NODE_STAGE)
    assert command("report", "run", config("[limits]\nsm_min_tflops = 3")).returncode == 2
