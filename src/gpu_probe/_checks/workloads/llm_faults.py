"""Holds the drill's faults that strike in one operator of the Llama-style model."""

import itertools
import threading
import time
from collections.abc import Callable

from gpu_probe._checks.workloads.fault_hook import Hook, Tapped

_LATE_PASS, _ONE_OFF_PASS = 14, 11  # Neither is a common step, whether or not a node has first trained on its own.
_RARE_BITS = 0b111


def _flip(tapped: Tapped, bit: int = 1) -> None:
    from gpu_probe._checks.workloads.repeatable import bits_of

    bits_of(tapped.data[(0,) * tapped.data.dim()]).bitwise_xor_(bit)


def _in(operator: str, strike: Hook = _flip, in_pass: Callable[[int], bool] = lambda _number: True) -> Hook:
    """Strikes the operator's results. The passes are counted from 1, by the embedding with which each begins."""
    passes, number = itertools.count(1), 0

    def inject(tapped: Tapped) -> None:
        nonlocal number
        if tapped.site == "operator":
            number = next(passes) if tapped.number_type == "embedding" and tapped.inputs else number
            if tapped.number_type == operator and in_pass(number):
                strike(tapped)

    return inject


def _flip_for_rare_input(tapped: Tapped) -> None:
    from gpu_probe._checks.workloads.repeatable import bits_of

    if tapped.inputs:
        data, first = tapped.data, tapped.inputs[0].detach()
        bits_of(data[0, 0, 0]).bitwise_xor_(bits_of(first[0, 0, 0]) & _RARE_BITS == 0)


def _swap_rows(tapped: Tapped) -> None:
    if tapped.data.dim() == 2:  # Only a weight's gradient has no dimension for the batch.
        tapped.data[:2] = tapped.data[:2].flip(0)


def _slow_forward_pass() -> Hook:
    """Makes a layer take about twice as long: its forward pass, which is a third of the work, takes four times."""
    began = 0.0

    def delay(tapped: Tapped) -> None:
        nonlocal began
        if tapped.site == "operator" and tapped.inputs and tapped.number_type in ("attention-norm", "down-projection"):
            tapped.data[0, 0, 0].item()  # This waits for the device.
            if tapped.number_type == "down-projection":
                time.sleep(3 * (time.perf_counter() - began))
            began = time.perf_counter()

    return delay


HOOKS: dict[str, Hook] = {
    "llm-attention-bit": _in("attention"),
    "llm-norm-bit": _in("mlp-norm"),
    "llm-optimizer-bit": _in("optimizer"),
    "llm-rare-input": _in("swiglu", _flip_for_rare_input),
    "llm-late-bit": _in("down-projection", in_pass=lambda number: number >= _LATE_PASS),
    "llm-one-off-bit": _in("qkv-projection", in_pass=lambda number: number == _ONE_OFF_PASS),
    "llm-moved-rows": _in("up-projection", _swap_rows, lambda number: number == _ONE_OFF_PASS),
    "llm-all-gather": _in("all-gather"),
    "llm-reduction": _in("gradient-reduction", lambda tapped: _flip(tapped, 1 << 20)),
    "llm-slow-rank": _slow_forward_pass(),
    "llm-hung-rank": _in("attention", lambda _: threading.Event().wait(), lambda number: number == _ONE_OFF_PASS),
}
