"""The real nvidia-ml-py, over a stand-in for the driver's library. It answers as the H200 in h200.json did.

TEST_GPUS lists each GPU's state: ok, lost, denied, unknown or hang. In its place, no-driver or mismatch stop NVML.
TEST_NVML names a JSON file of other answers, {GPU: {CALL: ANSWER}}, that is read anew whenever it changes.
An answer is a list of the call's outputs, or an error's code.
"""

import sys as _sys
from importlib.machinery import PathFinder as _PathFinder
from pathlib import Path as _Path

from nvml_library import Library as _Library

_elsewhere = [entry for entry in _sys.path if _Path(entry).resolve() != _Path(__file__).resolve().parent]
exec(_PathFinder.find_spec("pynvml", _elsewhere).loader.get_code("pynvml"))
nvmlLib = _Library()
