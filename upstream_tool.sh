# shellcheck shell=bash disable=SC2034,SC2153 # variables are shared with the caller
# Functions that run_nccl.sh and run_gpu_burn.sh share, to find or build a tool and to run it with a deadline.
#
# The script sets CALLERS_VARIABLES (first), TOOL (its name), PREFIX (of its variables), PROGRAMS (its installed
# names), URL and COMMIT, and defines `build SOURCE_DIR OUT_DIR`, which leaves ${PROGRAMS[0]} and what it needs there.

FAULT=1 USAGE=2 INCOMPLETE=3 UNAVAILABLE=4
CLONE_SECONDS=30
DATACENTRE_ARCHITECTURES=" 70 75 80 86 89 90 100 103 120 "
export LC_ALL=C

say() { echo "${0##*/}: $*" >&2; }
finish() { say "${@:2}"; exit "$1"; }
unavailable() { finish $UNAVAILABLE "$TOOL is not available: $1. Fix: $2."; }
setting() { local name=${PREFIX}_$1; echo "${!name:-${2:-}}"; }
print_help() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

# as_called CMD...: assigning to a name that the caller has exported changes it for our children too. This undoes it.
# shellcheck disable=SC2317 # called through `bounded`
as_called() { eval "$CALLERS_VARIABLES" 2>/dev/null; "$@"; }

GROUP='' STAGING='' FLOODED=''
WORK=$(mktemp -d 2>/dev/null || mktemp -d -p /dev/shm) || finish $INCOMPLETE "no writable temporary folder: set TMPDIR"
trap 'end_group; rm -rf "$WORK" "$STAGING"' EXIT
trap 'finish $INCOMPLETE interrupted' INT TERM HUP

# Kills the process group without waiting, because a process that is stuck in the driver survives SIGKILL.
end_group() {
    if [[ -n $GROUP ]] && kill -TERM -- "-$GROUP" 2>/dev/null; then
        sleep 0.3
        kill -KILL -- "-$GROUP" 2>/dev/null
    fi
    GROUP=
}

# bounded SECONDS OUTPUT_FILE CMD...: prints CMD's output and saves it. Returns its status, or 124 at the deadline.
bounded() {
    local deadline=$((SECONDS + $1)) output=$2 status=$WORK/status.$RANDOM
    # If one of its workers dies, gpu-burn prints endlessly.
    local most_bytes=$((16 * 1024 * 1024 + $1 * 64 * 1024))
    shift 2
    set -m # The command gets its own process group, so that its children can be killed too.
    ({ "$@" </dev/null 2>&1; echo $? >"$status"; } | stdbuf -o0 head -c $most_bytes | tee "$output") &
    GROUP=$!
    disown
    set +m
    while kill -0 "$GROUP" 2>/dev/null && ((SECONDS < deadline)); do
        sleep 0.05
        # Once the command has exited, only a leftover child can be holding the pipe open.
        [[ ! -s $status ]] || ((deadline <= SECONDS + 2)) || deadline=$((SECONDS + 2))
    done
    local code=124
    [[ ! -s $status ]] || code=$(<"$status")
    end_group
    FLOODED=
    (($(stat -Lc %s "$output" 2>/dev/null || echo 0) < most_bytes)) || FLOODED=$((most_bytes >> 20))
    return "$code"
}

# Prints one line for each GPU that CUDA will see, with its compute capability as in "90".
visible_gpus() {
    [[ -e $WORK/gpus ]] ||
        bounded 20 "$WORK/gpus" nvidia-smi --query-gpu=index,uuid,compute_cap --format=csv,noheader >/dev/null
    awk -F', *' -v chosen="${CUDA_VISIBLE_DEVICES-all}" '
        BEGIN { count = split(chosen, entries, / *, */) }
        $1 ~ /^[0-9]+$/ {
            sub(/\./, "", $3)
            for (i = 1; i <= count; i++)
                if (chosen == "all" || entries[i] == $1 || (entries[i] ~ /^GPU-/ && index($2, entries[i]) == 1)) {
                    print $3
                    next
                }
        }' "$WORK/gpus"
}

# Sets GPUS. A lost GPU is reported, except under CUDA_VISIBLE_DEVICES, where it may belong to another job.
count_gpus() {
    local silent
    if [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
        GPUS=$(tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c .)
        return
    fi
    GPUS=$(visible_gpus | wc -l)
    silent=$(grep -m 1 -i -e 'GPU is lost' -e 'fallen off' -e 'requires reset' "$WORK/gpus") &&
        finish $FAULT "FAULT: $silent"
    silent=$(grep -m 1 'Unable to determine' "$WORK/gpus") && finish $INCOMPLETE "$silent"
}

visible_architectures() { visible_gpus | grep -x '[0-9]\+' | sort -nu | xargs; }

find_cuda() {
    local nvcc candidate
    nvcc=$(readlink -f "$(command -v nvcc)")
    for candidate in ${CUDA_HOME:+"$CUDA_HOME"} "${nvcc%/bin/nvcc}" /usr/local/cuda; do
        if [[ -x $candidate/bin/nvcc && -e $candidate/include/cuda_runtime.h ]]; then
            CUDA=$candidate
            return
        fi
        [[ -z ${CUDA_HOME:-} ]] || break
    done
    unavailable "it is not installed, and there is no nvcc to build it" \
        "Use the gpu-probe image, install the CUDA toolkit, or name a binary in ${PREFIX}_BIN"
}

# Sets ARCHITECTURES and GENCODE. Each GPU gets machine code, because PTX fails on a driver older than the toolkit.
choose_architectures() {
    local known architecture
    known=" $("$CUDA/bin/nvcc" --list-gpu-code | sed 's/^sm_//' | sort -n | xargs) "
    ARCHITECTURES=$(tr -d . <<<"${CUDA_ARCHITECTURES:-$(visible_architectures)}" | tr ',;' '  ')
    if [[ -z $ARCHITECTURES ]]; then # There is no GPU here, as when an image is built.
        for architecture in $known; do
            [[ $DATACENTRE_ARCHITECTURES != *" $architecture "* ]] || ARCHITECTURES+=${ARCHITECTURES:+ }$architecture
        done
    fi
    GENCODE=
    for architecture in $ARCHITECTURES; do
        [[ $known == *" $architecture "* ]] ||
            unavailable "$CUDA/bin/nvcc cannot build for sm_$architecture" "Point CUDA_HOME at a toolkit that can"
        GENCODE+="${GENCODE:+ }-gencode=arch=compute_$architecture,code=sm_$architecture"
    done
}

# Sets CACHE. Programs are run from it, so no other user may be able to write there.
find_cache() {
    local candidate
    for candidate in "${GPU_PROBE_CACHE:-${XDG_CACHE_HOME:-${HOME:-/nonexistent}/.cache}/gpu-probe}" \
        "${TMPDIR:-/tmp}/gpu-probe-cache-$EUID"; do
        CACHE=$(readlink -m "$candidate")/tools
        (umask 077 && mkdir -p "$CACHE") 2>/dev/null
        [[ -w $CACHE && -O $CACHE && -O ${CACHE%/*} && -z $(find "$CACHE" "${CACHE%/*}" -maxdepth 0 -perm /002) ]] &&
            chmod 700 "$CACHE" && return
        [[ -z ${GPU_PROBE_CACHE:-} ]] || break
    done
    unavailable "the cache ${CACHE%/*} is not writable by this user alone" "Point GPU_PROBE_CACHE at a folder of your own"
}

# shellcheck disable=SC2317 # called through `bounded`
clone() {
    export GIT_TERMINAL_PROMPT=0
    git clone --quiet --no-checkout -- "$1" "$3" && cd "$3" || return
    git checkout --quiet --detach "$2" -- 2>/dev/null ||
        { git fetch --quiet origin "$2" && git checkout --quiet --detach FETCH_HEAD; }
}

fetch_source() {
    local source=$1 url commit
    url=$(setting URL "$URL") commit=$(setting COMMIT "$COMMIT")
    if [[ -n $source ]]; then
        cp -RL -- "$source/." "$WORK/source" && chmod -R u+w "$WORK/source" && return
        unavailable "$source cannot be copied" "Correct ${PREFIX}_SOURCE"
    fi
    command -v git >/dev/null || unavailable "it is not installed, and there is no git" "Install git"
    bounded $CLONE_SECONDS /dev/null clone "$url" "$commit" "$WORK/source" >&2 ||
        unavailable "commit ${commit:0:12} could not be cloned from ${url/\/\/*@/\/\/}" \
            "Use the gpu-probe image, or name a copy of the source in ${PREFIX}_SOURCE or a binary in ${PREFIX}_BIN"
}

# Builds in a separate folder and renames the result into place. Nodes that share the cache need no lock, which NFS and Lustre
# may not offer and a killed node would keep, and none ever sees half a build.
build_into() {
    command -v make >/dev/null || unavailable "it is not installed, and there is no make" "Install make and g++"
    say "building $TOOL for sm_${ARCHITECTURES// /, sm_}"
    fetch_source "$2"
    STAGING=$(mktemp -d "$CACHE/.building.XXXXXX") || unavailable "$CACHE is full" "Free some space"
    if ! bounded "${GPU_PROBE_BUILD_TIMEOUT:-3600}" "$WORK/build.log" build "$WORK/source" "$STAGING" >/dev/null; then
        tail -n 30 "$WORK/build.log" >&2
        unavailable "its build failed or took too long" "Read the build's output, or use the gpu-probe image"
    fi
    echo "$ARCHITECTURES" >"$STAGING/architectures"
    chmod 755 "$STAGING"
    mv -T "$STAGING" "$1" 2>/dev/null
    [[ -x $1/${PROGRAMS[0]} ]] || unavailable "$1 is damaged" "Delete it"
}

# Sets BINARY to the configured program, else an installed one, else one from the cache, which is built if necessary.
obtain() {
    local program source origin folder
    BINARY=$(setting BIN)
    for program in "${PROGRAMS[@]}"; do BINARY=${BINARY:-$(command -v "$program")}; done
    if [[ -n $BINARY ]]; then
        [[ -f $BINARY && -x $BINARY ]] || finish $USAGE "${PREFIX}_BIN: $BINARY is not a program"
        BINARY=$(readlink -f "$BINARY")
        return
    fi

    source=$(setting SOURCE) origin=$(setting COMMIT "$COMMIT")
    if [[ -n $source ]]; then
        [[ -f $source/Makefile ]] || finish $USAGE "${PREFIX}_SOURCE: $source has no Makefile"
        origin=$(cd "$source" && find -L . -name .git -prune -o -type f -exec sha256sum {} + | sort)
    fi
    find_cuda
    choose_architectures
    find_cache
    folder=$CACHE/$TOOL-$({ echo "$origin $GENCODE $CUDA ${NCCL_HOME:-}"; uname -m; "$CUDA/bin/nvcc" --version; } |
        sha256sum | cut -c-16)
    [[ -x $folder/${PROGRAMS[0]} ]] || build_into "$folder" "$source"
    BINARY=$folder/${PROGRAMS[0]}
}

# A binary with no code for this GPU reports wrong values on healthy hardware.
check_architectures() {
    local built='' needed have
    if [[ -f ${BINARY%/*}/architectures ]]; then
        built=$(<"${BINARY%/*}/architectures")
    elif command -v cuobjdump >/dev/null; then
        built=$(cuobjdump --list-elf "$BINARY" 2>/dev/null | grep -o 'sm_[0-9]*' | tr -dc '0-9\n' | sort -nu | xargs)
    fi
    for needed in ${built:+$(visible_architectures)}; do
        for have in $built; do
            ((have / 10 == needed / 10 && have <= needed)) && continue 2
        done
        unavailable "$BINARY has no code for this GPU (sm_$needed)" "Rebuild it, or the image, with a CUDA that supports this GPU"
    done
}

# conclude TOOL_STATUS VERDICT: VERDICT is "fault WHY", "incomplete WHY" or "ok WHAT", read from the tool's text.
conclude() {
    echo >&2 # The tool may have stopped in mid-line.
    [[ $2 != fault* ]] || finish $FAULT "FAULT: ${2#* }"
    [[ -z $FLOODED ]] || finish $INCOMPLETE "$TOOL printed too much output, and was cut off at $FLOODED MiB"
    case $1:$2 in
    124:*) finish $INCOMPLETE "$TOOL timed out and was killed" ;;
    0:ok*) finish 0 "OK: ${2#* }" ;;
    0:*) finish $INCOMPLETE "${2#* }" ;;
    *) finish $INCOMPLETE "$TOOL exited with code $1" ;;
    esac
}
