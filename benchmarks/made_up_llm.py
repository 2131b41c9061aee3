"""What a healthy rank stores in the `llm` check at `standard`, for the made-up runs and the fleet simulator."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.training.llm.sizing import STANDARD

LAYER_TFLOPS = 543
_STEP_SHARE = 0.8  # The whole step of a rank in a large job, compared with one layer alone.
_WINDOWS = ((2, 8.97), (14, 6.61), (25, 3.02), (36, 2.35), (37, 2.32))


def readings(
    rank: int,
    world: int,
    shards: int,
    setting: dict[str, Any],
    noisy: Callable[[float], float],
    tflops: float = LAYER_TFLOPS,
    slowest_tflops: float = LAYER_TFLOPS,
    conditions: str = "0e7408cea84f",
) -> list[dict[str, Any]]:
    """`tflops` is the rank's own speed, and all ranks step at the pace of the slowest."""
    step = STANDARD.tokens * STANDARD.flop_per_token / (_STEP_SHARE * slowest_tflops * 1e12)
    plan = msgspec.to_builtins({"shape": STANDARD, "limit": "", "alone": replace(STANDARD, layers=2)})
    plan |= {"device": "cuda", "world": world, "shards": shards, "ranks_per_gpu": 1, "memory_mib": 81079}
    plan |= {"seconds_in_node": 0.03, "seconds_across_nodes": 0.02 * (world > shards)}
    plan |= {"node_step": round(0.97 * step, 6) if world > shards else None}
    plan |= {"node_fingerprint": "5c0de2a17b3f904" if world > shards else None, "planned_seconds": 12}
    stored, taken = [{"plan": plan | {"first_step": ["03013e4b454000f", conditions]}}], 0
    for last_step, loss in _WINDOWS:
        steps, taken = last_step - taken, last_step
        window = {"last_step": last_step, "steps": steps, "checked": steps, "ended": round(0.34 * last_step, 3)}
        window |= {"seconds": round(steps * step, 6), "median": round(step, 6), "longest": round(step, 6)}
        stored.append({"window": window | {"loss": loss, "memory_mib": 42474}})
        if stored[2:]:
            stored[-1]["alone"] = {"tflops": noisy(tflops), "setting": setting, "fingerprints": ["7be1a0c94d2e661"]}
    end = {"steps": taken, "is_finite": True, "is_voter": True, "outvoted": 0, "shard": rank % shards}
    return [*stored, {"end": end | {"replica": [f"e0c2db950a279{rank % shards:02}", conditions]}}]


def dissent(step: int = 9, operator: str = "attention", **changes: Any) -> dict[str, Any]:
    """The reading of a rank that has lost a vote against three others, in every try."""
    vote = {"tries": 3, "wrong_tries": 3, "is_decided": True, "is_steady": True, "voters": 4, "agreeing": 3}
    where = {"step": step, "subject": "compute", "operator": operator, "place": "the forward pass of layer 2"}
    return {"dissent": where | vote | {"alike": 0, "is_odd_kind": False} | changes}
