"""What the nodes do next in the fabric stage, given all records so far. Pure, so any node comes to the same."""

import itertools
from collections.abc import Sequence, Set

from gpu_probe._checks import fabric_load, of_stage
from gpu_probe._config import Config
from gpu_probe._fabric import pairing
from gpu_probe._judge import across, rails
from gpu_probe._judge.links import judge_links
from gpu_probe._judge.node import troubled
from gpu_probe._judge.records import NodeRecords
from gpu_probe._judge.rounds import PATHS, Rounds
from gpu_probe._records import Manifest, Meeting, Purpose, Round

MOST_FOLLOW_UPS = 10
MOST_TRIES = 3


def next_round(
    manifest: Manifest,
    config: Config,
    nodes: Sequence[NodeRecords],
    earlier: Sequence[Round],
    gone: Set[str],
    may_sweep: bool,
) -> Round:
    known = Rounds(config, nodes)
    present = known.fit - gone
    scopes = {check.scope for check in of_stage(manifest.checks, "fabric")}
    tries = [each for each in earlier if each.purpose == "all"]
    stalled = bool(tries) and not known.all_finished(tries[-1].number)

    def meeting(members: Sequence[str]) -> Meeting:
        first, everyone = known.arrivals[members[0]], [known.arrivals[node] for node in members]
        slots = tuple(known.nodes[node].devices.slots for node in members)
        return Meeting(tuple(members), slots, first.hosts, first.port, all(arrival.timed for arrival in everyone))

    def round_of(purpose: Purpose | None, groups: Sequence[Sequence[str]], sweep: bool = False) -> Round:
        problems = () if purpose else across.problems(manifest, nodes)
        meetings, number = tuple(map(meeting, groups)), len(earlier) + 1
        return Round(
            number=number, purpose=purpose, meetings=meetings, sweep=sweep, gone=tuple(sorted(gone)), problems=problems
        )

    def next_sweep() -> Round | None:
        for path in PATHS:
            proven = present & known.diagnoses[path].proven
            if pairs := pairing.unmet_pairs(known.places[path], known.trials[path], proven):
                return round_of(path, pairs, sweep=True)
        return None

    members = [node for node in known.nodes if node in present]
    if "pairs" in scopes:
        for path in PATHS:
            if _follow_ups(earlier, path) < MOST_FOLLOW_UPS and (
                pairs := pairing.next_pairs(known.places[path], known.trials[path], known.diagnoses[path], present)
            ):
                return round_of(path, pairs)
        in_doubt = not tries and sum(e.purpose == "adapters" for e in earlier) == 1 and rails.could_be_faster(known)
        if in_doubt and (pairs := pairing.neighbours(known.places["adapters"], known.trials["adapters"], present)):
            return round_of("adapters", pairs)
        if may_sweep and config.level == "deep" and (sweep := next_sweep()):
            return sweep
        excluded = troubled(judge_links(known))
        members = [node for node in members if node not in excluded]
        # If all together stall for no known reason, some pair that has not met yet may be it.
        if may_sweep and stalled and tuple(members) == tries[-1].meetings[0].nodes and (sweep := next_sweep()):
            return sweep
    is_due = not tries or (stalled and tuple(members) != tries[-1].meetings[0].nodes and len(tries) < MOST_TRIES)
    return round_of("all", [members]) if "all-ranks" in scopes and members and is_due else round_of(None, [])


def hold_seconds(manifest: Manifest, config: Config) -> float:
    return fabric_load.seconds(config) if fabric_load.CHECK.name in manifest.checks else 0


def _follow_ups(earlier: Sequence[Round], path: Purpose) -> int:
    latest = itertools.takewhile(lambda each: not each.sweep and each.purpose != "all", reversed(earlier))
    return sum(each.purpose == path for each in latest)
