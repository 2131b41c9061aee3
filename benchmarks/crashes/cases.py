"""Draws the jobs to crash, and writes down the truth about each one for score.py."""

import json
import random
import shutil
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

COLLECTIVE = ["subgroup_hang", "hang", "skipped_collective", "wrong_op", "wrong_size"]
RAISED = ["exception", "assert", "custom_exception", "early_exception", "memory_error", "dataloader", "nan", "restarts"]
BLAME = {
    **dict.fromkeys([*COLLECTIVE, *RAISED, "sys_exit", "os_exit", "sigkill", "segfault", "abort"], "program"),
    "cuda_oom": "program",
    **dict.fromkeys(["missing_module", "port_in_use", "absent_node"], "setup"),
    **dict.fromkeys(["time_limit", "cancel", "requeue", "preemption"], "scheduler"),
    "lost_node": "machine",
    **dict.fromkeys(["none", "caught_exception"], "none"),
}
TRUTH_LOCK = threading.Lock()


@dataclass(frozen=True)
class Case:
    folder: Path
    fault: str
    launcher: str
    python: str
    dumps: str
    nodes: int
    per_node: int
    ranks: list[int]
    labels: bool
    kill_on_bad_exit: bool


def plan(out: Path, versions: dict[str, str], faults: Sequence[str], rng: random.Random) -> list[Case]:
    """Draw pairs of jobs with one fault, and shuffle one job of each pair into each half."""
    recorders = [python for python, version in versions.items() if int(version.split(".")[1]) >= 9]
    pairs = [(fault, True) for fault in COLLECTIVE[:4] if recorders] + [(fault, False) for fault in faults]
    cases = []
    for (fault, must_dump), number in zip(pairs, rng.sample(range(len(pairs)), len(pairs)), strict=True):
        launchers = ["torchrun"] * 2 if fault == "restarts" else rng.sample(["torchrun", "srun"], 2)
        pythons = rng.sample((recorders if must_dump else list(versions)) * 2, 2)
        for half, launcher, python in zip(rng.sample(["seen", "unseen"], 2), launchers, pythons, strict=True):
            nodes, per_node = rng.choice([(2, 2), (2, 2), (2, 3), (3, 2)])
            size = nodes * per_node
            ranks = rng.choice([[0], [size - 1], [rng.randrange(1, size - 1)], sorted(rng.sample(range(size), 2))])
            if fault in COLLECTIVE[2:]:  # Only a minority can be called wrong.
                ranks = ranks[: (size - 1) // 2]
            elif fault in ("missing_module", "absent_node", "lost_node"):
                node = rng.randrange(1, nodes)
                ranks = list(range(node * per_node, (node + 1) * per_node))
            elif fault == "port_in_use":
                ranks = [0]
            elif BLAME[fault] == "scheduler" or fault == "none":
                ranks = []
            modes = ["exception", "exception+sigterm"] + ([] if must_dump else ["sigterm", "none", "none"])
            dumps = rng.choice(modes) if python in recorders else "none"
            labels, kill = rng.random() < 0.5, rng.random() < 0.5
            folder = out / half / f"job-{number:02}"
            cases.append(Case(folder, fault, launcher, python, dumps, nodes, per_node, ranks, labels, kill))
    return sorted(cases, key=lambda case: case.folder.parent.name)


def program(case: Case, notes: Path, step: int, rng: random.Random) -> str:
    """Return the training program with its options. Its copy in `notes` has a name that gives nothing away."""
    shutil.copy(Path(__file__).with_name("job.py"), notes / "train.py")
    step = 0 if case.fault in ("early_exception", "missing_module", "absent_node") else step
    fault = f"--fault {case.fault} --ranks {' '.join(map(str, case.ranks))} --step {step}"
    style = f"--subgroups {int(rng.random() < 0.3)} --all-print {rng.randrange(2)}"
    return f"{notes}/train.py --notes {notes} {fault} {style}"


def write_truth(case: Case, version: str, notes: Path, hosts: Sequence[str]) -> None:
    """Add a job that has ended to its half's truth.json."""
    started = {int(note.name[5:]): note.read_text() for note in notes.glob("host-*")}
    injected = sorted(int(note.name[6:]) for note in notes.glob("fault-*"))
    print(f"{case.folder}: {case.fault}, planned on ranks {case.ranks}, reached on {injected}", flush=True)
    if BLAME[case.fault] == "program" and not injected:  # The job died of something else, such as a slow machine.
        return
    ranks = [] if BLAME[case.fault] == "none" else injected or case.ranks
    entry = {
        "folder": case.folder.name,
        "fault": case.fault,
        "launcher": case.launcher,
        "torch": version,
        "labels": case.labels,
        "kill_on_bad_exit": case.kill_on_bad_exit,
        "dumps": any(case.folder.glob("trace_rank_*")),
        "first_ranks": [rank for rank in ranks if rank in started],  # If torchrun starts no rank, none is at fault.
        "first_nodes": sorted({started.get(rank, hosts[rank // case.per_node]) for rank in ranks}),
        "blame": BLAME[case.fault],
    }
    with TRUTH_LOCK:
        path = case.folder.with_name("truth.json")
        entries = {old["folder"]: old for old in (json.loads(path.read_text()) if path.exists() else [])}
        entries[case.folder.name] = entry
        path.write_text(json.dumps([entries[name] for name in sorted(entries)], indent=1) + "\n")
