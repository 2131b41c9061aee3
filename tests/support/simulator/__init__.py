"""Simulated clusters, on which gpu-probe's real scheduler, record writer and judge run.

These modules hold the physical truth, and import no rule or limit from the product:

- `hardware` describes GPUs, ports and nodes, `shapes` draws healthy clusters, and `faults` damages them.
- `node_readings`, `fabric_readings` and `training_readings` answer where a check would measure.
- `network` works out how fast the rails between two nodes run.

`job` runs the product on a cluster, and `scorecard` compares its report with the truth.
"""
