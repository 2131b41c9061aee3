"""Runs the features that training builds on collectives, and compares each with the same work done on one rank."""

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


def sync_batch_norm(group: RankGroup, traffic: Traffic) -> None:
    if group.device.type != "cuda" or group.size < 2:
        traffic.left_out = "it needs two ranks, on GPUs"
        return
    generator = torch.Generator().manual_seed(0)
    # The ranks' data differ in mean and variance, so that the statistics of one rank alone are far off.
    batches = [torch.randn(2, 8, _WIDTH, 3, 3, generator=generator) * (1 + rank) + rank for rank in range(group.size)]

    def results(norm: nn.Module, inputs: torch.Tensor, slopes: torch.Tensor) -> list[torch.Tensor]:
        outputs = norm(inputs.requires_grad_())
        outputs.backward(slopes)
        assert inputs.grad is not None
        return [outputs.detach(), inputs.grad, norm.get_buffer("running_mean"), norm.get_buffer("running_var")]

    local_rows = slice(8 * group.position, 8 * (group.position + 1))
    joined = results(nn.BatchNorm2d(_WIDTH).double(), *(part.clone() for part in torch.cat(batches, 1).double()))
    shared = results(nn.SyncBatchNorm(_WIDTH).to(group.device), *(p.to(group.device) for p in batches[group.position]))
    references = joined[0][local_rows], joined[1][local_rows], *joined[2:]
    for what, got, expected in zip(
        ("output", "gradient", "running mean", "running variance"), shared, references, strict=True
    ):
        _verify_close(traffic, f"SyncBatchNorm's {what}", got, expected)


def sparse_rows(group: RankGroup, traffic: Traffic) -> None:
    """Gathers sparse rows and their ids, as frameworks do, because NCCL has no sparse all-reduce."""

    def touched(rank: int) -> torch.Tensor:
        return (torch.arange(_TOUCHED) // 2 * 7 + 3 * rank) % _ROWS  # Rows repeat within and across ranks.

    def gradient(rank: int, sparse: bool, device: torch.device) -> torch.Tensor:
        table = torch.zeros(_ROWS, _WIDTH, device=device, requires_grad=True)
        slopes = payloads.rows([rank], _TOUCHED * _WIDTH, torch.float16, device).float().view(_TOUCHED, _WIDTH)
        nn.functional.embedding(touched(rank).to(device), table, sparse=sparse).backward(slopes)
        assert table.grad is not None
        return table.grad

    def gathered(local: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.zeros_like(local) for _ in range(group.size)]
        dist.all_gather(parts, local.contiguous(), group.handle)
        return parts

    local_gradient = gradient(group.position, True, group.device).coalesce()
    ids, values = torch.cat(gathered(local_gradient.indices()), 1), torch.cat(gathered(local_gradient.values()))
    pushed = torch.sparse_coo_tensor(ids, values, local_gradient.shape, check_invariants=True).coalesce()
    dense = torch.stack([gradient(rank, False, torch.device("cpu")) for rank in range(group.size)]).sum(0)
    every_row = torch.arange(_ROWS, device=group.device)
    wanted = {"the same": every_row, "different": touched(group.position + 1), "sliced": every_row[group.position :: 3]}
    for name, rows in wanted.items():
        pulled = pushed.index_select(0, rows.to(group.device)).to_dense().cpu()
        payloads.verify(traffic, f"sparse rows pulled by {name} ids", pulled, dense[rows.cpu()])


def forked_loader(group: RankGroup, traffic: Traffic) -> None:
    collectives.check_sums(group, _ROWS, traffic)  # This makes sure that the backend starts before the fork.
    data = payloads.rows(range(16), _WIDTH, torch.int64, torch.device("cpu"))
    loader = DataLoader(TensorDataset(data), batch_size=4, num_workers=2, multiprocessing_context="fork")
    batches = []
    for [batch] in loader:
        batches.append(batch.to(group.device))
        collectives.check_sums(group, _ROWS, traffic)
    payloads.verify(traffic, "the batches of forked workers", torch.cat(batches).cpu(), data)
    collectives.check_sums(group, _ROWS, traffic)


def tiny_fit(group: RankGroup, traffic: Traffic) -> None:
    """Fits a tiny model. Each rank's data affects only some weights, so it needs the gradients of all ranks."""
    features = 4 * group.size
    answer = torch.linspace(-2, 3, features, dtype=torch.float64, device=group.device)
    inputs = torch.eye(features, dtype=torch.float64, device=group.device)[group.position :: group.size]
    model = nn.Linear(features, 1, bias=False, dtype=torch.float64, device=group.device)
    shared = nn.parallel.DistributedDataParallel(model, process_group=group.handle)
    for _ in range(_FIT_STEPS):
        (shared(inputs).flatten() - inputs @ answer).square().sum().backward()
        assert model.weight.grad is not None
        model.weight.data -= group.size / 4 * model.weight.grad  # Each step halves the error.
        model.weight.grad = None
    _verify_close(traffic, "the weights of a DDP fit", model.weight.detach().flatten(), answer)


def _verify_close(traffic: Traffic, what: str, got: torch.Tensor, expected: torch.Tensor) -> None:
    got, expected = got.double().cpu(), expected.cpu()
    payloads.verify(traffic, what, torch.where(got.isclose(expected, _TOLERANCE, _TOLERANCE), expected, got), expected)


FEATURES = {
    "SyncBatchNorm": sync_batch_norm,
    "sparse gradients": sparse_rows,
    "a DDP fit": tiny_fit,
    "forked data loaders": forked_loader,
}
