# shellcheck shell=bash
# A pre-flight for your own batch file: paste it in, or source it. Ask for a few nodes more than you need. Then:
#   gpu_preflight 16 || exit
#   srun --nodes=16 --nodelist="$GOOD_NODES" --exclude="$OTHER_NODES" ...
# It checks every node and the fabric, and sets GOOD_NODES to that many that passed: by default, to all of them.
# gpu-probe must be on PATH. For a container, give its srun options in PREFLIGHT_SRUN_ARGS, with the run folder mounted.

gpu_preflight() {
    local run=${PREFLIGHT_DIR:-$PWD/gpu-probe-results}/preflight-$SLURM_JOB_ID
    local options extra step all one stage good wanted
    read -ra options <<<"--level=quick ${PREFLIGHT_ARGS:-}"
    read -ra extra <<<"${PREFLIGHT_SRUN_ARGS:-}"
    step=(timeout -k 10 "${PREFLIGHT_SECONDS:-600}" srun --overlap --whole --no-kill --kill-on-bad-exit=0 --wait=0)
    all=("${step[@]}" --nodes="$SLURM_JOB_NUM_NODES" --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 "${extra[@]}")
    one=("${step[@]}" --nodes=1 --ntasks=1 --ntasks-per-node=1 --gres=none --nodelist="$SLURMD_NODENAME" "${extra[@]}")
    GOOD_NODES='' OTHER_NODES=$SLURM_JOB_NODELIST
    mkdir -p "$run" || return 2
    "${one[@]}" gpu-probe plan "${options[@]}" --stages=node,fabric --out="$run" >/dev/null || return
    # A task's exit code is of its own node only. The report judges them all.
    for stage in node fabric; do
        "${all[@]}" gpu-probe "$stage" "${options[@]}" --out="$run" >/dev/null || true
    done
    "${one[@]}" gpu-probe report "$run" --store >&2 || true
    "${one[@]}" gpu-probe report "$run" --format=good-nodes --output="$run/report.good-nodes" || true
    good=$(xargs -r -d '\n' scontrol show hostnames <"$run/report.good-nodes") || return 3
    wanted=${1:-$(grep -c . <<<"$good" || true)}
    if [[ -z $good ]] || (($(wc -l <<<"$good") < wanted)); then
        echo "gpu-probe: too few nodes passed the pre-flight: see $run" >&2
        return 1
    fi
    good=$(head -n "$wanted" <<<"$good")
    # shellcheck disable=SC2034 # They are for the caller.
    GOOD_NODES=$(scontrol show hostlistsorted "${good//$'\n'/,}") \
        OTHER_NODES=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | { grep -Fxv "$good" || true; } | paste -sd,)
}
