"""Notices a group of the config that applies to no node, so that its spec and limits do not lapse in silence."""

from collections.abc import Iterator

from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding, Manifest
from gpu_probe._rules import node_groups
from gpu_probe._slurm.hostlists import fold_hosts

_MISNAMED = Code(
    "run.group-misnamed",
    "A group names a node with more or fewer leading zeros, so its spec and limits do not apply to that node.",
    "Correct `nodes` in [[groups]], and judge the run again with `gpu-probe report --config`.",
)
_UNUSED = Code("run.group-unused", "No node of the run is in this group, so its spec and limits were not applied.")


def findings(manifest: Manifest) -> Iterator[Finding]:
    config = manifest.config
    if misnamed := node_groups.misnamed(config, manifest.nodes):
        message = f"[[groups]] writes the names of {fold_hosts(misnamed)} with other leading zeros."
        yield _MISNAMED("error", message, check="run")
    used = {node_groups.group_of(config, node) for node in manifest.nodes}
    for group in (group for group in config.groups if group not in used):
        yield _UNUSED("skip", f"No node of this run is in the group {group.nodes}.", check="run")
