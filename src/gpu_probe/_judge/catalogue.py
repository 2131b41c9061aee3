"""Finds the codes, which are defined beside the rules that use them."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator
from types import ModuleType

from gpu_probe import _checks, _judge, _rules
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding


def codes_in(*packages: ModuleType) -> dict[str, Code]:
    """Collects the constants of each module, and the values of its constant dicts. The result is sorted by name."""
    codes: dict[str, Code] = {}
    for code in (code for package in packages for code in _defined_in(package)):
        if codes.setdefault(code.name, code) is not code:
            raise ValueError(f"the code {code.name} is defined twice")
    return dict(sorted(codes.items()))


@functools.cache
def of_a_run() -> dict[str, Code]:
    return of_plugins() | codes_in(_checks, _rules, _judge)


def code_of(finding: Finding) -> Code:
    return of_a_run().get(finding.code) or Code(finding.code, finding.message)


def of_plugins() -> dict[str, Code]:
    return {code.name: code for module in _checks.plugins.modules() for code in _constants_of(module)}


def _defined_in(package: ModuleType) -> Iterator[Code]:
    yield from _constants_of(package)
    for member in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        if not member.name.endswith(".workloads"):  # The workloads import torch.
            module = importlib.import_module(member.name)
            yield from _defined_in(module) if member.ispkg else _constants_of(module)


def _constants_of(module: ModuleType) -> Iterator[Code]:
    for constant in (value for name, value in vars(module).items() if name.isupper()):
        values = constant.values() if isinstance(constant, dict) else [constant]
        yield from (value for value in values if isinstance(value, Code))
