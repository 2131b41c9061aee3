#!/usr/bin/env bash
# usage: run_nccl.sh [ARGUMENT...]  run all_reduce_perf on all visible GPUs with checking on; later arguments win
#        run_nccl.sh --build-only   find or build it, and print its path
#
# The output is printed, and saved in NCCL_TESTS_OUTPUT (default /tmp/nccl.txt).
# Exit: 0 healthy, 1 fault, 2 wrong usage, 3 incomplete, 4 the tool is not available.
# Settings: NCCL_TESTS_BIN, NCCL_TESTS_SOURCE, NCCL_TESTS_URL, NCCL_TESTS_COMMIT, NCCL_TESTS_TIMEOUT (300 s),
# NCCL_HOME, CUDA_HOME, CUDA_ARCHITECTURES, GPU_PROBE_CACHE.
set -u

CALLERS_VARIABLES=$(export -p)
TOOL=nccl-tests PREFIX=NCCL_TESTS PROGRAMS=(all_reduce_perf)
URL=https://github.com/NVIDIA/nccl-tests.git
COMMIT=2535da805b34e96d1dc08be66289be1a6d57f5ad
# shellcheck source=upstream_tool.sh
source "$(dirname "$(readlink -f "$0")")/upstream_tool.sh" || exit 3

# Prints the NCCL folder to build and run with. If the system has no NCCL, uses the one from torch's wheel.
nccl_home() {
    if [[ -n ${NCCL_HOME:-} ]]; then
        echo "$NCCL_HOME"
    elif [[ ! -e /usr/include/nccl.h && ! -e ${CUDA_HOME:-/usr/local/cuda}/include/nccl.h ]]; then
        "${GPU_PROBE_PYTHON:-python3}" -c 'import nvidia.nccl as nccl; print(list(nccl.__path__)[0])' 2>/dev/null
    fi
}

# shellcheck disable=SC2317 # called by `obtain`
build() {
    local home settings=("CUDA_HOME=$CUDA" "NVCC_GENCODE=$GENCODE")
    home=$(nccl_home)
    if [[ -e $home/lib/libnccl.so.2 ]]; then # The wheel lacks the libnccl.so that the linker looks for.
        mkdir -p "$WORK/nccl/lib" && ln -s "$home/include" "$WORK/nccl" &&
            ln -s "$home/lib/libnccl.so.2" "$WORK/nccl/lib/libnccl.so" || return
        settings+=("NCCL_HOME=$WORK/nccl")
    fi
    as_called make -B -j "$(env -u OMP_NUM_THREADS nproc)" -C "$1" "${settings[@]}" && cp "$1/build/all_reduce_perf" "$2"
}

# Opens descriptor 3 on a new file and renames that into place, which replaces a planted link and never follows it.
open_saved_copy() {
    local draft
    [[ $1 != /dev/* || $1 == /dev/shm/* ]] || { exec 3>/dev/null; return; }
    draft=$(mktemp "$1.XXXXXX") || finish $USAGE "cannot write $1: set NCCL_TESTS_OUTPUT"
    exec 3>"$draft"
    chmod +r "$draft"
    mv -fT "$draft" "$1" 2>/dev/null || say "$1 cannot be replaced, so the output goes to $draft"
}

# An unknown flag prints the usage and exits 0, and the footer says "0 OK" when nothing was checked.
read_verdict() {
    awk -v unchecked_wanted="$2" '
        function end_row(    cells, count, first, half) {
            if (row == "") return
            count = split(row, cells, " "); row = ""; rows++
            first = 4 + (cells[4] ~ /^[a-z]+$/) + has_root
            if (count < first + 7) broken = 1
            if (cells[first + 3] == "N/A") unchecked = 1
            for (half = first; half <= first + 4 && half + 3 <= count; half += 4) {
                if (counts_wrong && cells[half + 3] + 0 > 0) wrong = 1
                if (cells[half + 2] + 0 > peak) peak = cells[half + 2] + 0
            }
        }
        /Test (NCCL|CUDA) failure|Test timeout/ { broken = 1 }
        { sub(/([A-Za-z][A-Za-z0-9_.-]*)?:[0-9]+:[0-9]+ \[[0-9]+\] ([^ ]+ )?NCCL (INFO|WARN|TRACE).*/, "") }
        /^ *[0-9]+ +[0-9]+ +[a-z]/ { end_row(); row = $0; next }
        row != "" && /^([-+0-9.e ]|N\/A|inf|nan)+$/ { row = row " " $0 } # NCCL_DEBUG lines land inside rows.
        /^#/ { end_row() }
        /^# +Rank +[0-9]+ / { ranks++ }
        /^# +size +count +type/ { has_root = /root/; counts_wrong = /#wrong/ }
        /^# Out of bounds values/ { footer++; if ($7 + 0 > 0) wrong = 1 }
        /^# Avg bus bandwidth/ { footer++; slow = /FAILED/ }
        END {
            end_row()
            speed = ranks == 1 ? "with one GPU there is no bandwidth to judge" : "peak bus bandwidth " peak " GB/s"
            if (wrong) print "fault NCCL returned wrong values"
            else if (slow) print "fault the average bandwidth is under NCCL_TESTS_MIN_BW"
            else if (!rows || !ranks || (ranks > 1 && !peak)) print "incomplete nothing was measured"
            else if (broken || footer < 2) print "incomplete the table is incomplete"
            else if (unchecked && !unchecked_wanted) print "incomplete the values were not checked"
            else print "ok " (unchecked ? "values NOT checked" : "correct values") "; " speed
        }' "$1"
}

case ${1:-} in
-h | --help) print_help; exit 0 ;;
--build-only) obtain; echo "$BINARY"; exit 0 ;;
esac
seconds=${NCCL_TESTS_TIMEOUT:-300}
[[ $seconds =~ ^[1-9][0-9]{0,6}$ ]] || finish $USAGE "NCCL_TESTS_TIMEOUT must be whole seconds, not '$seconds'"
unchecked_wanted=0
[[ ! " $* " =~ \ (-c\ ?|--check[\ =])0\  ]] || unchecked_wanted=1

open_saved_copy "${NCCL_TESTS_OUTPUT:-/tmp/nccl.txt}" # This comes first, so that an old pass cannot hide a new failure.
obtain
count_gpus
check_architectures
((GPUS > 0)) || finish $INCOMPLETE "no GPU is visible"
# Upstream links with no rpath.
for libraries in "$(nccl_home)/lib" "${CUDA:-}/lib64"; do
    [[ $libraries != /*/* ]] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$libraries
done
CALLERS_VARIABLES+=$'\n'$(declare -p LD_LIBRARY_PATH 2>/dev/null)

bounded "$seconds" "$WORK/output" as_called "$BINARY" -b 8 -e 1G -f 8 -g "$GPUS" -c 1 "$@"
status=$?
cat "$WORK/output" >&3 || finish $INCOMPLETE "the output could not be saved"
conclude $status "$(read_verdict "$WORK/output" $unchecked_wanted)"
