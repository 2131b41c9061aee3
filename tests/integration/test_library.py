"""The layer under the command line."""

from pathlib import Path

from gpu_probe import _library, api
from gpu_probe._model.config import Config


def test_a_stage_runs_from_a_config_and_its_report_can_be_loaded_again(node):
    node.set(3, {"CurrPcieLinkWidth": [8]})
    stored = _library.run_stage("node", Config(level="passive", only=("pcie",)), out=Path("run")).report
    for report in (stored, api.load_report("run")):
        assert [(f.code, f.gpu.index) for f in report.findings if f.is_alarm] == [("pcie.width-low", 3)]
