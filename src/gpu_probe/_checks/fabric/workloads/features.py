"""What training frameworks build on the collectives, each held against the same work done by one rank."""

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gpu_probe._checks.fabric.workloads import collectives, payloads
from gpu_probe._checks.fabric.workloads.rendezvous import RankGroup
from gpu_probe._model.traffic import Traffic

_ROWS, _WIDTH, _TOUCHED = 97, 5, 12
_FIT_STEPS = 30
_TOLERANCE = 1e-4


def sync_batch_norm(group: RankGroup, seen: Traffic) -> None:
    if group.device.type != "cuda" or group.size < 2:
        seen.left_out = "it needs two ranks, on GPUs"
        return
    generator = torch.Generator().manual_seed(0)
    # Ranks differ in mean and spread, so that statistics of one alone are far off.
    batches = [torch.randn(2, 8, _WIDTH, 3, 3, generator=generator) * (1 + rank) + rank for rank in range(group.size)]

    def results(norm: nn.Module, inputs: torch.Tensor, slopes: torch.Tensor) -> list[torch.Tensor]:
        outputs = norm(inputs.requires_grad_())
        outputs.backward(slopes)
        assert inputs.grad is not None
        return [outputs.detach(), inputs.grad, norm.get_buffer("running_mean"), norm.get_buffer("running_var")]

    own = slice(8 * group.position, 8 * (group.position + 1))
    joined = results(nn.BatchNorm2d(_WIDTH).double(), *(part.clone() for part in torch.cat(batches, 1).double()))
    shared = results(nn.SyncBatchNorm(_WIDTH).to(group.device), *(p.to(group.device) for p in batches[group.position]))
    rights = joined[0][own], joined[1][own], *joined[2:]
    for what, got, right in zip(
        ("output", "gradient", "running mean", "running variance"), shared, rights, strict=True
    ):
        _verify_close(seen, f"SyncBatchNorm's {what}", got, right)


def sparse_rows(group: RankGroup, seen: Traffic) -> None:
    """NCCL has no sparse all-reduce, so rows and their ids are gathered, as frameworks do it."""

    def touched(rank: int) -> torch.Tensor:
        return (torch.arange(_TOUCHED) // 2 * 7 + 3 * rank) % _ROWS  # Each twice, and some by several ranks.

    def gradient(rank: int, sparse: bool, device: torch.device) -> torch.Tensor:
        table = torch.zeros(_ROWS, _WIDTH, device=device, requires_grad=True)
        slopes = payloads.rows([rank], _TOUCHED * _WIDTH, torch.float16, device).float().view(_TOUCHED, _WIDTH)
        nn.functional.embedding(touched(rank).to(device), table, sparse=sparse).backward(slopes)
        assert table.grad is not None
        return table.grad

    def gathered(mine: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.zeros_like(mine) for _ in range(group.size)]
        dist.all_gather(parts, mine.contiguous(), group.handle)
        return parts

    own = gradient(group.position, True, group.device).coalesce()
    ids, values = torch.cat(gathered(own.indices()), 1), torch.cat(gathered(own.values()))
    pushed = torch.sparse_coo_tensor(ids, values, own.shape, check_invariants=True).coalesce()
    dense = torch.stack([gradient(rank, False, torch.device("cpu")) for rank in range(group.size)]).sum(0)
    every_row = torch.arange(_ROWS, device=group.device)
    wanted = {"the same": every_row, "different": touched(group.position + 1), "sliced": every_row[group.position :: 3]}
    for name, rows in wanted.items():
        pulled = pushed.index_select(0, rows.to(group.device)).to_dense().cpu()
        payloads.verify(seen, f"sparse rows pulled by {name} ids", pulled, dense[rows.cpu()])


def forked_loader(group: RankGroup, seen: Traffic) -> None:
    collectives.check_sums(group, _ROWS, seen)  # By now the backend has surely started.
    data = payloads.rows(range(16), _WIDTH, torch.int64, torch.device("cpu"))
    loader = DataLoader(TensorDataset(data), batch_size=4, num_workers=2, multiprocessing_context="fork")
    batches = []
    for [batch] in loader:
        batches.append(batch.to(group.device))
        collectives.check_sums(group, _ROWS, seen)
    payloads.verify(seen, "the batches of forked workers", torch.cat(batches).cpu(), data)
    collectives.check_sums(group, _ROWS, seen)


def tiny_fit(group: RankGroup, seen: Traffic) -> None:
    """Each rank's data bears on its own weights only, so none reaches the answer without the others' gradients."""
    features = 4 * group.size
    answer = torch.linspace(-2, 3, features, dtype=torch.float64, device=group.device)
    inputs = torch.eye(features, dtype=torch.float64, device=group.device)[group.position :: group.size]
    model = nn.Linear(features, 1, bias=False, dtype=torch.float64, device=group.device)
    shared = nn.parallel.DistributedDataParallel(model, process_group=group.handle)
    for _ in range(_FIT_STEPS):
        (shared(inputs).flatten() - inputs @ answer).square().sum().backward()
        assert model.weight.grad is not None
        model.weight.data -= group.size / 4 * model.weight.grad  # Halves the error.
        model.weight.grad = None
    _verify_close(seen, "the weights of a DDP fit", model.weight.detach().flatten(), answer)


def _verify_close(seen: Traffic, what: str, got: torch.Tensor, right: torch.Tensor) -> None:
    got, right = got.double().cpu(), right.cpu()
    payloads.verify(seen, what, torch.where(got.isclose(right, _TOLERANCE, _TOLERANCE), right, got), right)


FEATURES = {
    "SyncBatchNorm": sync_batch_norm,
    "sparse gradients": sparse_rows,
    "a DDP fit": tiny_fit,
    "forked data loaders": forked_loader,
}
