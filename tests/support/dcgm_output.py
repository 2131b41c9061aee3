"""Made-up output of `dcgmi diag`. A test's results are one status, or a status and an error, for each GPU."""

import json

MISMATCH = 58, "A memory mismatch was detected on GPU {}, but no error was reported by CUDA or NVML."
PERSISTENCE = 29, 'Persistence mode for GPU {} is disabled. Enable it by running "nvidia-smi -i <gpuId> -pm 1" as root.'
ALLOCATION = 56, "Couldn't allocate at least 75.0% of GPU memory on GPU {}"
SLOW = 30, "Bandwidth of GPU {} in direction d2h of 3.10 did not exceed minimum required bandwidth of 9.00."

_BORDER = f"+{'-' * 27}+{'-' * 48}+"


def _category(name):
    return "Deployment" if name == "software" else "Hardware"


def _each(results):
    for gpu, result in enumerate(results):
        status, (error_id, text) = (result, (None, "")) if isinstance(result, str) else result
        yield gpu, status, error_id, text.format(gpu)


def _worst(results):
    statuses = {status for _, status, _, _ in _each(results)}
    return next(status for status in ("Fail", "Warn", "Pass", "Skip", "Not Run") if status in statuses)


def _json(root, tests, identity, summary):
    def result(gpu, status, error_id, text):
        warnings = {"warnings": [{"error_id": error_id, "warning": text}]} if text else {}
        return {**identity(gpu), "status": status, **warnings}

    categories = [
        {
            "category": _category(name),
            "tests": [{"name": name, "results": [result(*r) for r in _each(each)], **summary(each)}],
        }
        for name, each in tests.items()
    ]
    return (
        json.dumps({root: {"test_categories": categories}, "metadata": {}}, indent="\t", separators=(",", " : ")) + "\n"
    )


def json_3(tests):
    return _json("DCGM GPU Diagnostic", tests, lambda gpu: {"gpu_id": str(gpu)}, lambda results: {})


def json_4(tests):
    return _json(
        "DCGM Diagnostic",
        tests,
        lambda gpu: {"entity_group": "GPU", "entity_id": gpu},
        lambda results: {"test_summary": {"status": _worst(results)}},
    )


def _rows(name, text):
    return [f"| {name * (not at):<26}| {text[at : at + 45]:<47}|" for at in range(0, len(text), 45)]


def _table(tests, rows_of):
    lines = [
        "Successfully ran diagnostic for group.",
        _BORDER,
        *_rows("Diagnostic", "Result"),
        _BORDER.replace("-", "="),
    ]
    lines += [f"|{'-----  Metadata  ':-<27}+{'-' * 48}|", *_rows("DCGM Version", "3.3.7")]
    for name, results in tests.items():
        lines += [f"+{f'-----  {_category(name)}  ':-<27}+{'-' * 48}+", *rows_of(name, results)]
    return "\n".join([*lines, _BORDER, ""])


def table_3(tests):
    def rows_of(name, results):
        gpus = {}
        for gpu, status, _, _ in _each(results):
            gpus.setdefault(status, []).append(str(gpu))
        for at, (status, ids) in enumerate(gpus.items()):
            yield from _rows(name * (not at), f"{status} - GPU{'s' * (len(ids) > 1)}: {', '.join(ids)}")
        for gpu, _, _, text in _each(results):
            yield from _rows("Warning", text and f"GPU {gpu} {text}")

    return _table(tests, rows_of)


def table_4(tests):
    def rows_of(name, results):
        yield from _rows(name, _worst(results))
        for gpu, status, _, text in _each(results):
            shown = {"Warn": "Fail"}.get(status, status)
            yield from (*_rows("", f"GPU{gpu}: {shown}"), *_rows(f"Warning: GPU{gpu}", text))

    return _table(tests, rows_of)


FORMS = (json_3, json_4, table_3, table_4)
