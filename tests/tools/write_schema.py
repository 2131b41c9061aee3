"""Prints the JSON Schema of the report: python tests/tools/write_schema.py >src/gpu_probe/_assets/report.schema.json"""

import json

import msgspec

from gpu_probe._model.report import Report

ADDED_SINCE_0_1 = {
    "Report": ["coverage", "image", "settings"],
    "Finding": ["code", "parts", "transport", "during"],
    "Retest": ["found_again"],
    "WaiverUse": ["code"],
}


def schema():
    parts = msgspec.json.schema(Report)["$defs"]
    for name, part in parts.items():
        # A report omits no field, but one that an earlier release stored lacks those that were added since.
        part["required"] = [field for field in part["properties"] if field not in ADDED_SINCE_0_1.get(name, ())]
        part.pop("description", None)
        for field in part["properties"].values():
            field.pop("default", None)
        del part["title"]
        if name == "Report":
            part["properties"]["schema"] = {"const": 1}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "gpu-probe report",
        "description": "What `gpu-probe report --format json` prints. Later releases may add fields.",
        **parts.pop("Report"),
        "$defs": parts,
    }


if __name__ == "__main__":
    print(json.dumps(schema(), indent=2))
