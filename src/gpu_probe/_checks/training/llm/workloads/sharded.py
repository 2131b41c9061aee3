"""The decoder under torch's FSDP, with AdamW. It is sharded within a node, and replicated across nodes."""

import functools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

from gpu_probe._checks.training.llm.sizing import Shape
from gpu_probe._checks.training.llm.voting import Checksums
from gpu_probe._checks.training.llm.workloads import decoder
from gpu_probe._checks.training.llm.workloads.checksums import Ledger, Operator
from gpu_probe._checks.training.llm.workloads.trace import Trace
from gpu_probe._checks.workloads import fault_hook
from gpu_probe._checks.workloads.timing import Mark
from gpu_probe._platform import progress_marker

_LR_TIMES_WIDTH, _LR_WARM_UP_STEPS = 0.5, 5
_TRIAL_WEIGHTS = 2**22
# An average of equal bf16 numbers is exact in fp32, except for the division and for numbers that are flushed to 0.
_AVERAGE_TOLERANCE: dict[str, Any] = {"rtol": 2**-18, "atol": 1e-30, "equal_nan": True}


class Results(NamedTuple):
    operators: Sequence[Operator]
    values: Checksums

    @classmethod
    def of(cls, counts: Mapping[Operator, Tensor]) -> "Results":
        return cls(list(counts), tuple(torch.stack(list(counts.values())).tolist()) if counts else ())


class Pass(NamedTuple):
    loss: float
    checksums: Results
    wrongly_gathered: Results
    """For each unit, the number of weights of this rank's own shard that the all-gather has changed."""
    wrongly_averaged: Results


def adamw(weights: Iterable[Tensor], lr: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(weights, lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


class ShardedModel:
    def __init__(
        self, shape: Shape, seed: int, device: torch.device, node: dist.ProcessGroup, across: dist.ProcessGroup | None
    ) -> None:
        """`node` has the ranks that share one copy of the weights, and `across` those that hold the same shard."""
        self._device, self._trace, self._shard_number = device, Trace(device), node.rank()
        self._is_sharded = node.size() > 1
        groups: Any = node
        if node.size() == 1:
            strategy, groups = ShardingStrategy.NO_SHARD, across or node
        elif across:
            strategy, groups = ShardingStrategy.HYBRID_SHARD, (node, across)
        else:
            strategy = ShardingStrategy.FULL_SHARD
        precision = MixedPrecision(param_dtype=decoder.NUMBER_TYPE, reduce_dtype=torch.float32)
        # This is the first of torch's two FSDPs. In torch 2.4 the second is private, and does not run on the CPU.
        wrap = functools.partial(FullyShardedDataParallel, process_group=groups, sharding_strategy=strategy)
        wrap = functools.partial(wrap, mixed_precision=precision, device_id=device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # It advises DDP in place of NO_SHARD.
            units = {u.name: wrap(u) for u in decoder.units(shape, decoder.FirstWeights(seed, device), self._trace)}
            self._model = wrap(decoder.Decoder(units.values()))
        self._shards = {name: next(unit.parameters()) for name, unit in units.items()}
        self._lr, self._updates = _LR_TIMES_WIDTH / shape.width, 0
        self._optimizer, self._has_run = adamw(self._shards.values(), self._lr), False

    def compute(
        self,
        tokens: Tensor,
        activity: str,
        is_checked: bool,
        is_common: bool = False,
        checks_average: bool = False,
        is_muted: bool = False,
    ) -> Pass:
        """Computes the averaged gradient, and changes no weight. A common step also tries the optimizer."""
        trace, kept = self._trace, dict[str, Tensor]()
        gathered_wrongly, averaged_wrongly = dict[Operator, Tensor](), dict[Operator, Tensor]()
        # In the first pass CUDA loads kernels, which makes a rank wait for its collectives at any point.
        trace.begin(activity, is_checked, is_muted, is_paced=self._has_run)
        trial: list[Tensor] = []

        def compare_own_shard(unit: str, weights: Sequence[Tensor]) -> None:
            gathered = self._own_part(unit, weights)
            expected = self._masters[unit][: len(gathered)].to(gathered.dtype)
            differs = gathered.view(torch.int16) != expected.view(torch.int16)
            gathered_wrongly[Operator("all-gather", f"the forward pass of {unit}")] = differs.count_nonzero()

        def keep(unit: str, gradients: Sequence[Tensor]) -> None:
            trial[:] = trial or [gradients[-1].flatten()[:_TRIAL_WEIGHTS].float()]
            if checks_average:
                kept[unit] = self._own_part(unit, gradients)

        self._masters = {unit: shard.data for unit, shard in self._shards.items()}
        trace.on_weights = compare_own_shard if self._is_sharded else None
        trace.on_gradients = keep if is_common else None
        self._optimizer.zero_grad()
        trace.finish()
        loss = self._model(tokens)
        loss.backward()
        trace.finish()
        self._has_run = True
        for unit in self._shards:
            fault_hook.tap("operator", averaged := self._gradient(unit), "gradient-reduction")
            if (own := kept.pop(unit, None)) is not None:
                is_right = torch.isclose(averaged[: len(own)], own.float(), **_AVERAGE_TOLERANCE)
                averaged_wrongly[Operator("gradient-reduction", unit)] = (~is_right).count_nonzero()
        if trial:
            self._try_optimizer(trial[0])
        checksums = Results(trace.checksums.operators, trace.checksums.read())
        return Pass(loss.item(), checksums, Results.of(gathered_wrongly), Results.of(averaged_wrongly))

    def update(self, activity: str, is_checked: bool) -> Ledger:
        """Takes the optimizer's step. If `is_checked`, returns checksums that must be equal on all replicas."""
        progress_marker.working(f"the optimizer of {activity}")
        self._updates += 1
        self._optimizer.param_groups[0]["lr"] = self._lr * min(1, self._updates / _LR_WARM_UP_STEPS)
        self._optimizer.step()
        ledger = Ledger()
        for unit in self._shards if is_checked else ():
            ledger.add(Operator("gradient-reduction", unit), self._gradient(unit))
        for unit, shard in self._shards.items():
            fault_hook.tap("operator", shard.data, "optimizer")
            if is_checked:
                ledger.add(Operator("optimizer", unit), shard)
        Mark(self._device).wait()
        return ledger

    def final_weights(self) -> tuple[Checksums, bool]:
        """Returns the checksums of this rank's shards, and whether all their weights are finite."""
        ledger = Ledger()
        for unit, shard in self._shards.items():
            ledger.add(Operator("optimizer", unit), shard)
        return ledger.read(), all(bool(shard.sum().isfinite()) for shard in self._shards.values())

    def release(self) -> None:
        """Frees the GPU's memory now. FSDP's hooks would keep the model alive for longer."""
        self._optimizer.zero_grad()
        self._optimizer.state.clear()
        for shard in self._shards.values():
            shard.untyped_storage().resize_(0)
        torch.cuda.empty_cache()

    def _gradient(self, unit: str) -> Tensor:
        gradient = self._shards[unit].grad
        assert gradient is not None
        return gradient

    def _own_part(self, unit: str, tensors: Sequence[Tensor]) -> Tensor:
        """FSDP lines up a unit's weights, and gives each rank an equal part. The last part may end in padding."""
        size = len(self._masters[unit])
        start, parts = self._shard_number * size, []
        for tensor in tensors:
            parts.append(tensor.detach().flatten()[max(start, 0) : max(start + size, 0)])
            start -= tensor.numel()
        return torch.cat(parts)

    def _try_optimizer(self, gradient: Tensor) -> None:
        """Runs AdamW on numbers that all ranks have. Its real step cannot be compared, as each has another shard."""
        weights = gradient.flip(0)
        optimizer = adamw([weights], self._lr)
        for shift in (0, 1):  # The second step also reads the moments.
            weights.grad = gradient.roll(shift)
            optimizer.step()
        self._trace.note(Operator("optimizer", "a trial step"), (), weights)
