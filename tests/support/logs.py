"""Output of the upstream tools, written to their formats, with each fault that they are known to hide."""

from helpers import DATA


def captured(name):
    return (DATA / "gpu-burn" / f"{name}.txt").read_bytes().decode()


def burn_log(*gpus, said=None, seconds=30):
    """Each GPU is a list of (products, errors), one for each fifth of the run. -1 products is a dead worker."""
    text = f"Burning for {seconds} seconds.\n"
    for fifth, cells in enumerate(zip(*gpus, strict=True), 1):
        work = " - ".join(f"{products} (50000 Gflop/s)" for products, _ in cells)
        marks = [" (DIED!)" if products < 0 else " (WARNING!)" if errors else "" for products, errors in cells]
        errors = "- ".join(f"{errors} {mark}" for (_, errors), mark in zip(cells, marks, strict=True))
        text += f"\r{fifth * 20}.0%  proc'd: {work}   errors: {errors}  temps: {' - '.join(['50 C'] * len(cells))} "
        text += "\n\tSummary at:   Fri Dec 25 05:13:16 AM UTC 2026\n\n"
    verdicts = "".join(f"\tGPU {index}: {word}\n" for index, word in enumerate(said or ["OK"] * len(gpus)))
    return f"{text}done\n\nTested {len(gpus)} GPUs:\n{verdicts}"


WELL = [(14 * step, 0) for step in range(1, 6)]

# Name: the log, and each GPU's status.
BURNS = {
    "healthy": (burn_log(WELL, WELL), ["pass", "pass"]),
    "faulty": (burn_log(WELL, [(n, 3) for n, _ in WELL], said=["OK", "FAULTY"]), ["pass", "fail"]),
    "faulty by its last line only": (burn_log(WELL, WELL, said=["FAULTY", "OK"]), ["fail", "pass"]),
    "counter reset, then OK": (burn_log([(14, 0), (28, 7), *WELL[2:]], WELL), ["fail", "pass"]),
    "counter overflowed": (burn_log([(14, -2147), *WELL[1:]], [(14, 0), (28, -5), *WELL[2:]]), ["fail", "fail"]),
    "no work on one": (burn_log(WELL, [(0, 0)] * 5), ["pass", "error"]),
    "stalled after one batch": (burn_log([(14, 0)] * 5, WELL), ["error", "pass"]),
    "stalled after a slow start": (burn_log([(0, 0)] * 2 + [(14, 0)] * 3, WELL), ["error", "pass"]),
    "a slow start": (burn_log([(0, 0)] * 2 + WELL[:3], WELL), ["pass", "pass"]),
    "died, then OK": (burn_log([(14, 0)] + [(-1, 0)] * 4, WELL), ["error", "pass"]),
    "died with garbage counts": (burn_log(WELL, [(-1, 32764)] * 5, said=["OK", "FAULTY"]), ["pass", "error"]),
    "wrong, then died": (burn_log([(14, 2)] + [(-1, -1)] * 4, WELL, said=["FAULTY", "OK"]), ["fail", "pass"]),
    "no verdict": (burn_log(WELL, WELL).partition("done")[0], ["error", "error"]),
    "nothing to compare": (
        burn_log(WELL) + "Results are 268435456 bytes each, thus performing 1 iterations\n",
        ["error"],
    ),
    "init error, then OK": ("Couldn't init a GPU test: Error in cublasCreate\n" + burn_log(WELL), ["error"]),
    "help text": ("GPU Burn\nUsage: gpu-burn [OPTIONS] [TIME]\n", ["error"]),
    "real, healthy": (captured("ok-h200"), ["pass"]),
    "real, tensor cores": (captured("ok-h200-tensor-cores"), ["pass"]),
    "real, faulty": (captured("faulty-h200"), ["fail"]),
    "real, died": (captured("died-h200"), ["error"]),
    "real, no work": (captured("false-ok-h200-no-work"), ["error"]),
    "real, no device": (captured("no-device"), ["error"]),
}


def nccl_log(ranks=2, check="0", last_check=None, out_of_bounds=0, column="#wrong", between=""):
    """Four sizes, with a peak bus bandwidth of 400. `between` lands inside every row."""
    lines = [
        "# nccl-tests version 2.17.9 nccl-headers=22803 nccl-library=22803",
        f"# nThread 1 nGpus {ranks} minBytes 1024 maxBytes 8192 step: 2(factor) iters: 20 validation: 1",
        "# Using devices",
        *(f"#  Rank  {r} Group  0 Pid   4242 on   gpu-07 device  {r} [0000:1b:00] NVIDIA H200" for r in range(ranks)),
        f"#  size  count  type  redop  root  time  algbw  busbw  {column}  time  algbw  busbw  {column}",
        "#   (B)  (elements)                 (us) (GB/s) (GB/s)           (us) (GB/s) (GB/s)",
    ]
    for step in range(4):
        busbw = 100 * (step + 1) * (ranks > 1)
        last = last_check if step == 3 and last_check else check
        halves = [f"   12.50  {busbw + 1:.2f}  {busbw:.2f}  {cell}" for cell in (check, last)]
        lines.append(between.join([f"  {1024 << step}  {256 << step}  float  sum  -1", *halves]))
    verdict = "FAILED" if out_of_bounds else "OK"
    return "\n".join(
        [*lines, f"# Out of bounds values : {out_of_bounds} {verdict}", "# Avg bus bandwidth    : 250 ", ""]
    )


DEBUG_LINE = "gpu-07:4242:4250 [0] NCCL INFO Connected all rings\n"
_FAILURE = "gpu-07: Test NCCL failure all_reduce.cu:44 'unhandled cuda error'\n"

# Name: the log, and its worst status in a live run.
ALL_REDUCES = {
    "healthy": (nccl_log(), "pass"),
    "NCCL_DEBUG inside the rows": (nccl_log(between=DEBUG_LINE), "pass"),
    "timestamps": (nccl_log(last_check="0  2026-12-25 05:13:16"), "pass"),
    "in-place half not checked": (nccl_log(last_check="N/A"), "pass"),
    "rounding delta in the old layout": (nccl_log(check="5e-07", column="error"), "pass"),
    "out of bounds in the old layout": (nccl_log(check="1e+00", column="error", out_of_bounds=8), "fail"),
    "wrong values": (nccl_log(last_check="1.57286e+06", out_of_bounds=1), "fail"),
    "wrong values, footer OK": (nccl_log(last_check="3"), "fail"),
    "wrong values amid NCCL_DEBUG": (nccl_log(check="3", between=DEBUG_LINE), "fail"),
    "wrong values, then cut off": (nccl_log(check="3", between="|").replace("|", "", 1).partition("|")[0], "fail"),
    "under its own minimum": (nccl_log().replace(": 250 ", ": 250 FAILED"), "fail"),
    "unchecked": (nccl_log(check="N/A"), "error"),
    "no footer": (nccl_log().partition("# Out of")[0], "error"),
    "failure inside a row": (nccl_log(between="|").partition("|")[0] + _FAILURE, "error"),
    "failure after the table": (nccl_log() + _FAILURE, "error"),
    "half a row": (nccl_log().replace("   12.50  201.00  200.00  0\n", "\n"), "error"),
    "usage text": ("USAGE: all_reduce_perf\n\t[-t,--nthreads <num threads>]\n", "error"),
    "nothing": ("", "error"),
}


H100 = "NVIDIA H100 80GB HBM3"
MIB = 2**20


def sweep(gbps, model=H100, ranks=8, hosts=("wren1",), largest=128 * MIB, latency=35e-6, debug="", factor=None):
    """Returns a table from 8 bytes up, of links that carry `gbps`. `debug` stands where NCCL's own lines do."""
    factor = 2 * (ranks - 1) / ranks if factor is None else factor
    sizes = [8 << power for power in range(40) if 8 << power <= largest]
    rows = []
    for size in sizes:
        seconds = latency + size * factor / 1e9 / gbps
        half = f"{seconds * 1e6:9.1f} {size / seconds / 1e9:7.2f} {size * factor / seconds / 1e9:7.2f}      0"
        rows.append(f"{size:12} {size // 4:12}     float     sum      -1 {half} {half}")
    on = [hosts[rank * len(hosts) // ranks] for rank in range(ranks)]
    lines = [
        f"# nThread 1 nGpus 1 minBytes 8 maxBytes {largest} step: 2(factor) iters: 20 validation: 1",
        *(f"#  Rank {r:2} Group  0 Pid  77 on {host:>10} device  {r % 8} [0x19] {model}" for r, host in enumerate(on)),
        *debug.splitlines(),
        "#  size  count  type  redop  root  time  algbw  busbw #wrong  time  algbw  busbw #wrong",
        *rows,
        "# Out of bounds values : 0 OK",
        "# Avg bus bandwidth    : 5.5",
    ]
    return "\n".join([*lines, ""])


def torchrun_summary(host, rank, title="Root Cause (first observed failure):"):
    fields = {"time": "2026-01-01_00:00:00", "host": host, "rank": f"{rank} (local_rank: 1)", "exitcode": "1 (pid: 7)"}
    return f"{title}\n[0]:\n" + "".join(f"  {name:<10}: {value}\n" for name, value in fields.items())
