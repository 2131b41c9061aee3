"""Simulates clusters with slow nodes, and counts how often the product's pairing and inference name just those."""

import argparse
import random
from collections.abc import Sequence
from typing import NamedTuple

from gpu_probe._checks.fabric.grading import JUDGED, Place, Trial
from gpu_probe._checks.fabric.pair_diagnosis import diagnose
from gpu_probe._checks.fabric.pairing import next_pairs

NOISE = 0.03
SIZES = (4, 5, 7, 8, 16, 33, 128, 1024, 4096)
SPEEDS = {
    "half speed": (0.5, 0.5),
    "half or worse": (0.02, 0.5),
    "20% slow": (0.8, 0.8),
    "12% slow": (0.88, 0.88),
    "healthy": (1.0, 1.0),
}


class Result(NamedTuple):
    bad: set[str]
    named: set[str]
    suspects: set[str]


def simulate(nodes: int, speeds: tuple[float, float], seed: int, rounds: int) -> Result:
    """After at most `rounds`. A pair runs as fast as its slower node."""
    chance = random.Random(f"{nodes} {speeds} {seed}")
    places = {f"n{number}": Place() for number in range(nodes)}
    bad = {node: chance.uniform(*speeds) for node in chance.sample(list(places), max(1, nodes // 10))}
    trials: list[Trial] = []
    found = diagnose(places, trials, JUDGED)
    for number in range(rounds):
        if not (pairs := next_pairs(places, trials, found, places.keys())):
            break
        trials += (Trial(number, p, 0, min(bad.get(node, 1) for node in p) * chance.gauss(1, NOISE)) for p in pairs)
        found = diagnose(places, trials, JUDGED)
    named = {node for fault in found.faults if fault.kind == "node" for node in fault.nodes}
    suspects = {node for fault in found.faults for node in fault.nodes} - named
    return Result({node for node, speed in bad.items() if speed < 1}, named, suspects)


def summary(runs: Sequence[Result]) -> str:
    exact, bad = sum(run.bad == run.named for run in runs), sum(len(run.bad) for run in runs)
    caught = f"{sum(len(run.bad & run.named) for run in runs) / bad:.1%}" if bad else "-"
    named, suspect = sum(len(run.named - run.bad) for run in runs), sum(len(run.suspects - run.bad) for run in runs)
    return f"{exact / len(runs):.1%} exact, {caught} of the bad named, good ones: {named} named, {suspect} suspect"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=1000, help="a fifth of them from 1,024 nodes on")
    options = parser.parse_args()
    for name, speeds in SPEEDS.items():
        for nodes in SIZES:
            seeds = range(options.seeds if nodes < 1024 else options.seeds // 5)
            runs = [simulate(nodes, speeds, seed, options.rounds) for seed in seeds]
            print(f"{name}, {nodes} nodes: {summary(runs)}", flush=True)


if __name__ == "__main__":
    main()
