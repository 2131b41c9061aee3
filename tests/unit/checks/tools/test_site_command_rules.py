"""What a site command's exit means, and which `[checks.NAME]` sections are refused."""

from pathlib import Path

import pytest

from gpu_probe import _checks
from gpu_probe._checks.tools import site_commands
from gpu_probe._checks.tools.site_commands import CommandRun
from gpu_probe._engine import planning
from gpu_probe._model import config_text
from gpu_probe._model.config import Config
from gpu_probe._model.errors import UsageError
from gpu_probe._model.overrides import overlay, read_file
from gpu_probe._model.task import Evidence
from gpu_probe._report import repeat


def configured(text):
    Path("site.toml").write_text(text)
    return overlay(Config(), read_file(Path("site.toml")))


def judged(run, **section):
    config = overlay(Config(), {"checks": {"mine": {"command": "x", **section}}})
    [finding] = site_commands.judge(Evidence([run], config, check="mine"))
    return finding


@pytest.mark.parametrize(
    ("exit_code", "plain", "nagios"),
    [
        (0, "pass command.ok", "pass command.ok"),
        (1, "fail command.failed", "warn command.warning"),
        (2, "fail command.failed", "fail command.failed"),
        (3, "fail command.failed", "error command.unknown"),
        (255, "fail command.failed", "error command.unknown"),
        (126, "error command.not-started", "error command.not-started"),
        (127, "error command.not-started", "error command.not-started"),
        (-9, "error command.killed", "error command.killed"),
        (137, "error command.killed", "error command.killed"),
        (None, "error command.timeout", "error command.timeout"),
    ],
)
def test_the_exit_code_decides(exit_code, plain, nagios):
    for exit_codes, expected in {"plain": plain, "nagios": nagios}.items():
        finding = judged(CommandRun(exit_code=exit_code, output_tail="OK"), exit_codes=exit_codes)
        assert f"{finding.status} {finding.code}" == expected


def test_the_sites_action_is_for_what_the_command_reports_and_not_for_a_broken_command():
    assert judged(CommandRun(exit_code=1), action="Mount it.").action == "Mount it."
    assert judged(CommandRun(exit_code=None), action="Mount it.").action != "Mount it."
    assert judged(CommandRun(exit_code=1)).action


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[checks.mine]\ncommand = "x"\ntimout = 3', "checks.mine.timout"),
        ('[checks.mine]\ncommand = " "', "checks.mine.command"),
        ("[checks.mine]\ncommand = []", "checks.mine.command"),
        ("[checks.mine]\ncommand = 3", "checks.mine.command"),
        ('[checks.mine]\ncommand = "a\\u0000b"', "checks.mine.command"),
        ('[checks.mine]\ncommand = "x"\nper = "rack"', "checks.mine.per"),
        ('[checks.mine]\ncommand = "x"\ntimeout = 0', "checks.mine.timeout"),
        ('[checks.mine]\ncomand = "x"', "checks.mine"),
        ('[checks.burn]\ncommand = "x"', "checks.burn"),
        ('[checks.fabric]\ncommand = "x"', "checks.fabric"),
        ("[checks.burn]\nspeed = 3", "checks.burn.speed"),
        ('[checks."../x"]\ncommand = "x"', "../x"),
        ('[checks]\ncommand = "x"', "[checks.NAME]"),
        ('[checks.a_b]\ncommand = "x"\n[checks.a-b]\ncommand = "y"', "checks.a-b"),
    ],
)
def test_a_bad_section_is_refused_with_its_cause(text, cause):
    with pytest.raises(UsageError) as refusal:
        _checks.select(configured(text))
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("level", "settings", "is_selected"),
    [
        ("passive", {"level": "passive"}, True),
        ("quick", {"level": "passive"}, False),
        ("quick", {"level": "deep"}, True),
        ("deep", {"level": "quick"}, False),
        ("deep", {"level": "quick", "require": "mine"}, True),
        ("deep", {"only": "Mine"}, True),
        ("passive", {"only": "pcie"}, False),
        ("passive", {"skip": "mine"}, False),
    ],
)
def test_it_is_selected_like_any_other_check(level, settings, is_selected):
    config = overlay(configured(f'[checks.mine]\ncommand = "x"\nlevel = "{level}"'), settings)
    assert ("mine" in [check.name for check in _checks.select(config)]) is is_selected


def test_the_command_that_repeats_a_run_has_the_sites_checks():
    config = configured("""[checks.mine]\ncommand = 'echo "a b" \\ $HOME'\ntimeout = "2m"\nper = "gpu"\n""")
    lines = repeat.commands(
        planning.make_manifest(config, "attempt", ["node1"]), config_text.changes(config)
    ).splitlines()
    assert configured("\n".join(lines[1 : lines.index("END")])) == config
