# shellcheck shell=bash
# A pre-flight for your own batch file: paste it in, or source it. Ask for a few nodes more than you need. Then:
#   gpu_preflight 16 || exit
#   srun --nodes=16 --ntasks=16 --nodelist="$GOOD_NODES" --exclude="$OTHER_NODES" ...
# It checks every node and the fabric, and sets GOOD_NODES to that many of the nodes that passed (default: all of them).
# It runs gpu-probe's batch file inside your job, so that file's settings apply. With CONTAINER_RUNTIME and DOCKER_IMAGE
# set, the gpu-probe on PATH may be the light install.

gpu_preflight() {
    local run=${RESULTS_DIR:-gpu-probe-results}/$SLURM_JOB_ID script before now good wanted
    GOOD_NODES='' OTHER_NODES=$SLURM_JOB_NODELIST
    [[ ${1-1} =~ ^[1-9][0-9]*$ ]] || { echo "gpu_preflight: '$1' is not a number of nodes" >&2; return 2; }
    script=$(gpu-probe template sbatch) || return 2
    before=$(timeout -k 5 90 cat "$run/manifest.json" 2>/dev/null) || true
    PROBE_ARGS="--level=quick --skip=train --expected-nodes=$SLURM_JOB_NODELIST ${PROBE_ARGS:-}" \
        CONTAINER_RUNTIME=${CONTAINER_RUNTIME:-none} bash -c "$script" >&2 || true
    # A job that was requeued has an earlier run in this folder.
    now=$(timeout -k 5 90 cat "$run/manifest.json" 2>/dev/null) && [[ $now != "$before" ]] || return 3
    good=$(gpu-probe report "$run" --format=good-nodes) || true
    [[ -z $good ]] || good=$(scontrol show hostnames "$good")
    wanted=${1:-$(wc -l <<<"$good")}
    if [[ -z $good ]] || (($(wc -l <<<"$good") < wanted)); then
        echo "gpu-probe: too few nodes passed the pre-flight: see $run" >&2
        return 1
    fi
    good=$(head -n "$wanted" <<<"$good")
    # shellcheck disable=SC2034 # The caller uses them.
    GOOD_NODES=$(scontrol show hostlistsorted "${good//$'\n'/,}") \
        OTHER_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | { grep -Fxv "$good" || true; } | paste -sd,)
}
