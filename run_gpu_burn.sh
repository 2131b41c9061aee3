#!/usr/bin/env bash
# usage: run_gpu_burn.sh [SECONDS]     burn all visible GPUs (default 30 s; it ends at most 10 s later)
#        run_gpu_burn.sh --build-only  find or build gpu-burn, and print its path
#
# Exit: 0 healthy, 1 fault, 2 wrong usage, 3 incomplete, 4 the tool is not available.
# Settings: GPU_BURN_BIN, GPU_BURN_SOURCE, GPU_BURN_URL, GPU_BURN_COMMIT, GPU_BURN_MEMORY (MB or N%),
# GPU_BURN_GRACE (the 10 s), CUDA_HOME, CUDA_ARCHITECTURES, GPU_PROBE_CACHE.
set -u

CALLERS_VARIABLES=$(export -p)
TOOL=gpu-burn PREFIX=GPU_BURN PROGRAMS=(gpu_burn gpu-burn)
URL=https://github.com/wilicc/gpu-burn.git
COMMIT=dfc30426a45613a36b5da53ef901a1e29d3db374
# shellcheck source=upstream_tool.sh
source "$(dirname "$(readlink -f "$0")")/upstream_tool.sh" || exit 3

# shellcheck disable=SC2317 # called by `obtain`
build() {
    local targets=(COMPUTE= "NVCCFLAGS=$GENCODE")
    grep -q fatbin "$1/Makefile" || targets=("COMPUTE=${ARCHITECTURES%% *}") # Older commits build PTX only.
    as_called make -B -C "$1" "CUDAPATH=$CUDA" "${targets[@]}" && cp "$1/gpu_burn" "$2" &&
        { cp "$1/compare.fatbin" "$2" 2>/dev/null || cp "$1/compare.ptx" "$2"; }
}

# gpu-burn exits 0 on FAULTY, prints OK when no work was done, and zeroes its error counters as it goes.
read_verdict() {
    tr '\r' '\n' <"$1" | awk -v seconds="$2" -v expected="$GPUS" '
        /proc.d:.*errors:/ {
            work = errors = $0
            sub(/.*proc.d:/, "", work); sub(/errors:.*/, "", work); gsub(/\([^)]*\)( - )?/, " ", work)
            sub(/.*errors:/, "", errors); sub(/temps:.*/, "", errors); gsub(/\([A-Z!]*\)|- /, " ", errors)
            gpus = split(work, products, " "); split(errors, counts, " ")
            for (i = 1; i <= gpus; i++) {
                if (products[i] < 0) died[i] = 1
                if (died[i] || products[i] == 0) continue
                if (counts[i] + 0 != 0) faulty[i] = 1
                if (products[i] + 0 <= done[i]) continue
                done[i] = products[i] + 0; last[i] = $1 * seconds / 100
                if (!batches[i]++) first[i] = last[i]
            }
        }
        /GPU [0-9]+: (OK|FAULTY) *$/ { i = $(NF - 1) + 1; verdict[i] = $NF; if (i > gpus) gpus = i }
        /thus performing [01] iterations/ { problem = "there was memory for only one result, so nothing was compared" }
        /Couldn.t init|Failure during|No clients are alive/ { problem = "a worker could not start, or died" }
        END {
            for (i = 1; i <= gpus; i++) {
                idle = seconds - last[i]; batch = batches[i] > 1 ? (last[i] - first[i]) / (batches[i] - 1) : 0
                if (faulty[i] || (verdict[i] == "FAULTY" && done[i] && !died[i])) bad = bad " " (i - 1)
                else if (died[i]) problem = "the worker of GPU " (i - 1) " died"
                else if (!done[i]) problem = "GPU " (i - 1) " finished no work"
                else if (verdict[i] != "OK") problem = "the output stopped before the verdict"
                else if (idle > 5 && idle > 3 * batch) problem = "GPU " (i - 1) " stalled"
            }
            if (bad != "") print "fault wrong results on visible GPU" bad
            else if (!gpus || gpus < expected) print "incomplete " gpus + 0 " of " expected " GPUs were tested"
            else if (problem != "") print "incomplete " problem
            else print "ok no errors on " gpus " GPU" (gpus > 1 ? "s" : "")
        }'
}

seconds=${1:-30} grace=${GPU_BURN_GRACE:-10}
case $#:$seconds in
1:-h | 1:--help) print_help; exit 0 ;;
1:--build-only) obtain; echo "$BINARY"; exit 0 ;;
esac
[[ $# -le 1 && $seconds =~ ^[1-9][0-9]{0,6}$ ]] || finish $USAGE "give the time in whole seconds, not '$*'"
[[ $grace =~ ^[1-9][0-9]{0,3}$ ]] || finish $USAGE "GPU_BURN_GRACE must be whole seconds, not '$grace'"

obtain
count_gpus
check_architectures
# gpu-burn reports work and checks the clock only once per batch. A batch that fills a large GPU takes over 10 s.
# -stts is a plain sleep, 30 s by default.
arguments=(-m "${GPU_BURN_MEMORY:-4096}" -stts 1)
# gpu-burn looks for its flags inside every argument, so no argument may be a path, which could contain "-h" or "-l".
cd "${BINARY%/*}" || finish $INCOMPLETE "cannot enter ${BINARY%/*}"
for kernel in compare.fatbin compare.ptx; do
    [[ ! -f $kernel ]] || { arguments+=(-c "$kernel"); break; }
done

bounded $((seconds + grace - 1)) "$WORK/output" as_called "$BINARY" "${arguments[@]}" "$seconds"
conclude $? "$(read_verdict "$WORK/output" "$seconds")"
