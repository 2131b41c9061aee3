"""Makes a planned run's records, either by running the real command or by copying those of another run."""

import contextlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpu_probe._drill.edits import Node
from gpu_probe._drill.scenarios import COMMAND_CHECK
from gpu_probe._engine import parent_watchdog
from gpu_probe._model import config_text
from gpu_probe._model.records import Manifest
from gpu_probe._platform import processes, scratch
from gpu_probe._store import checksums
from gpu_probe._store.run_folder import Attempt


def live(attempt: Attempt, site_command: Mapping[str, Any] | None = None) -> None:
    """Runs the attempt's stage, with a process on this machine for each node."""
    [stage], nodes = attempt.manifest.stages, attempt.manifest.nodes
    command = [stage, f"--out={attempt.folder.path}"]
    with contextlib.ExitStack() as cleanup:
        folder = cleanup.enter_context(scratch.folder())
        if site_command:  # A stage never takes a command from a run folder.
            (folder / "site.toml").write_text(
                "\n".join([f"[checks.{COMMAND_CHECK}]", *config_text.lines(site_command)])
            )
            command.append(f"--config={folder / 'site.toml'}")
        # These tasks are not a Slurm step, even if the drill is one.
        env = {"TMPDIR": str(folder), "SLURM_STEP_ID": None, **({"OMP_NUM_THREADS": "1"} if nodes[1:] else {})}
        tasks: list[processes.Child] = []
        cleanup.callback(processes.stop, tasks)
        for node in nodes:
            program = [*parent_watchdog.command("gpu_probe.__main__"), *command]
            tasks.append(processes.Child(program, {**env, "SLURMD_NODENAME": node}, attempt.log_path("drill", node)))
        while any(task.exit_code() is None for task in tasks):  # A stage keeps its own deadlines.
            time.sleep(0.05)


def copies(manifest: Manifest, healthy: Path) -> dict[str, Node]:
    """Returns a copy of the `healthy` records for each node."""
    lines = healthy.read_bytes().splitlines()

    def copy(line: bytes, node: str) -> dict[str, Any]:
        record = json.loads(line) | {"attempt": manifest.attempt, "node": node}
        return {name: value for name, value in record.items() if name != checksums.FIELD}

    return {node: Node([copy(line, node) for line in lines], manifest) for node in manifest.nodes}


def write(attempt: Attempt, nodes: Mapping[str, Node]) -> None:
    for name, node in nodes.items():
        sealer = checksums.Sealer()
        attempt.record_path("node", name).write_bytes(
            b"".join(sealer.line(json.dumps(line).encode()) for line in node.lines)
        )
