"""`gpu-probe explain` gives the same result for every log, in every way that people save and combine files."""

import pytest
from helpers import CAPTURES
from saved import LOGS, WAYS, captures, findings, substance, verdict


@pytest.mark.parametrize("name", LOGS)
def test_a_log_gives_its_verdict_however_it_was_saved(name):
    text, expected = LOGS[name]
    assert verdict(text) == expected, findings(text)
    clean = substance(text)
    for way, save in WAYS.items():
        assert substance(save(text)) == clean, way


def test_any_two_logs_in_one_file_give_the_findings_of_both():
    tools = [text for text, _ in LOGS.values() if not text.startswith("[") and findings(text)[-1].check != "explain"]
    # Two logs that lack their own start or end cannot be told from one.
    whole = [
        text for text in tools if "it is truncated" not in str(substance(text)) and not text.startswith("Couldn't")
    ]
    for first, second in zip(whole * 3, [*whole, *whole[7:], *whole[:7], *reversed(whole)], strict=True):
        if verdict(first) != "incomplete":
            both = substance(f"{first}\nsrun: step 2\n{second}")
            assert both == substance(first) + substance(second), (first[:300], second[:300])


@pytest.mark.captures
@pytest.mark.parametrize("every", [7, pytest.param(1, marks=pytest.mark.long)])
def test_every_capture_gets_one_of_its_verdicts_however_it_was_saved(every):
    found = captures("")
    folders = {entry["file"].partition("/")[0] for entry, _ in found}
    assert len(found) == sum(path.is_file() for folder in folders for path in (CAPTURES / folder).iterdir())
    for number, (entry, text) in enumerate(found):
        assert verdict(text) in entry["verdicts"], entry["file"]
        for way, save in list(WAYS.items())[number % every :: every]:
            assert substance(save(text + "\n")) == substance(text), (entry["file"], way)
