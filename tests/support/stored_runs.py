"""Whole stored jobs on made-up nodes, faults to put into their records, and the commands that read them."""

import contextlib
import io
import subprocess
import time
from pathlib import Path

import made_up_runs
from helpers import Verdict
from made_up_runs import readings

from gpu_probe._cli import main
from gpu_probe._model.config import Config
from gpu_probe._model.overrides import overlay

A, B, C, D, E = made_up_runs.names(5)
FOUR = (A, B, C, D)
NODE_STAGE = {"level": "quick", "skip": "fabric,train,telemetry"}


def store(folder, *changes, nodes=FOUR, days_ago=0, silent=(), gpus=8, **settings):
    def change(node, lines):
        for each in changes:
            each(node, lines)

    began = time.time() - 86400 * days_ago
    return made_up_runs.write_run(Path(folder), nodes, change, overlay(Config(), settings), began, silent, gpus)


def edited(at, check, gpu, **fields):
    """Changes the first reading of one GPU."""

    def change(node, lines):
        for reading in (readings(lines, check, gpu) or readings(lines, check)[gpu:])[: node == at]:
            reading.update(fields)

    return change


def wrong(node, gpu, example="1 for 2"):
    return edited(node, "matmul", gpu, wrong=1, example=example)


def narrow(node, gpu):
    return edited(node, "pcie", gpu, width=8)


def slow(node, gpu, share):
    return made_up_runs.slowed({(node, gpu): share})


def all_slow(share, nodes=FOUR):
    return made_up_runs.slowed({(node, gpu): share for node in nodes for gpu in range(8)})


def hot(at, load):
    def change(node, lines):
        for window in readings(lines, "telemetry") if node == at else ():
            if window.get("load") == load and "gpus" in window:
                window["gpus"][3]["throttle_reasons"] = [["hw_thermal"]] * len(window["times"])

    return change


def corrupt_between(*pair):
    def change(node, lines):
        partners = {line["round"]: line.get("partner") for line in lines if line["kind"] == "turn"}
        for line in (line for line in lines if line["kind"] == "reading" and line["check"] == "links"):
            if {node, partners[line["round"]]} == set(pair) and "timings" in line["data"]:
                line["data"].update(wrong=5, example="1 for 2")

    return change


def dropped(at, check):
    """As when its supervisor never got that far."""

    def change(node, lines):
        lines[:] = [line for line in lines if node != at or line.get("check") != check]

    return change


def rewrite(folder, old, new):
    for path in Path(folder).glob("*/*.jsonl"):
        path.write_text(path.read_text().replace(old, new))


def lose(folder, node, *stages):
    for stage in stages or "*":
        for path in Path(folder).glob(f"*/{stage}.{node}.jsonl"):
            path.unlink()


def command(*arguments):
    """In this process, which spares the start of Python."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(list(map(str, arguments)))
    out.flush()
    return subprocess.CompletedProcess(arguments, code, out.buffer.getvalue().decode(), err.getvalue())


def report(*arguments):
    return Verdict(command("report", *arguments, "--format=json"))


def alarms(result):
    return [(f["status"], f["check"], f["node"], f["gpu"] and f["gpu"]["index"]) for f in result.alarms]


def hosts(*arguments):
    """The bad ones and the good ones."""
    return tuple(command("report", *arguments, f"--format={kind}-nodes").stdout.strip() for kind in ("bad", "good"))


def codes(result):
    """Of the alarms, each with its status."""
    return {(finding["status"], finding["code"]) for finding in result.alarms}


def coverage(result, check):
    return {
        (entry["state"], entry["nodes"], entry["parts"][0], len(entry["parts"]))
        for entry in result.report["coverage"]
        if entry["check"] == check
    }
