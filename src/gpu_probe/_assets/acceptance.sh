#!/bin/bash
# Submits an acceptance run, unless the last one is still queued, and a small follow-up job that acts on its verdict.
# Start it by hand, from scrontab or from cron: `gpu-probe template scrontab`, `gpu-probe template cron`.
# This file, the results and gpu-probe's light install must be on storage that the nodes share.

# Edit these, or set them in the environment.
GPU_PROBE=${GPU_PROBE:-gpu-probe}                    # the install without torch; use a full path under cron, whose PATH is minimal
RESULTS_DIR=${RESULTS_DIR:-$HOME/gpu-probe-results}
MODE=${MODE:-job}                                    # job: all nodes at once. sweep: one job a node, for a busy cluster
NODES=${NODES:-}                                     # default: the partition's GPU nodes. Nodes out of service are left out
PARTITION=${PARTITION:-}                             # default: Slurm's default partition
SBATCH_ARGS=${SBATCH_ARGS:---gpus-per-node=1 --exclusive}  # for the tests; this takes every GPU of each node
DEADLINE=${DEADLINE:-12hours}                        # a test that cannot finish within this is dropped, and its nodes stay untested
CONCLUDE_ARGS=${CONCLUDE_ARGS:---cpus-per-task=2 --mem=2G --time=30}  # for the follow-up job
CONCLUDE_SECONDS=${CONCLUDE_SECONDS:-14400}           # how long after DEADLINE the follow-up job may end
JOB_NAME=${JOB_NAME:-gpu-probe-acceptance}           # the name of all these jobs; give each schedule its own
NOTIFY=${NOTIFY:-}                                   # a command to run when the verdict, the bad or the drained nodes change; stdin is the report
DRAIN=${DRAIN:-no}                                   # yes: drain by the config's [drain] rules. no: only list the nodes
DRAIN_ARGS=${DRAIN_ARGS:-}                           # such as --max-share=5%
TEXTFILE_DIR=${TEXTFILE_DIR:-}                       # for Prometheus: a shared folder that one node_exporter reads
KEEP_DAYS=${KEEP_DAYS:-}                             # remove runs and logs that are older; default: keep all
# The batch file's own settings go here too:
# export DOCKER_IMAGE=/shared/gpu-probe.sqsh PROBE_ARGS="--config /shared/site.toml"

set -u -o pipefail
say() { printf '%(%F %T)T %s: %s\n' -1 "$JOB_NAME" "$1"; }
give_up() { say "$2" >&2; exit "$1"; }

# with_words TEXT COMMAND...: runs COMMAND with TEXT's words appended. Honours quotes, and executes nothing in TEXT.
with_words() {
    local parsed words=()
    parsed=$(xargs -r printf '%s\n' <<<"$1") || give_up 2 "cannot split: $1"
    [[ -z $parsed ]] || mapfile -t words <<<"$parsed"
    "${@:2}" "${words[@]}"
}

# submit ARGS SCRIPT OPTION...: prints the job's id.
submit() {
    with_words "$1" sbatch --parsable --job-name="$JOB_NAME" --export=ALL --output="$state/logs/%j.out" \
        ${PARTITION:+"--partition=$PARTITION"} "${@:3}" <"$2" | cut -d';' -f1
}

# chosen_nodes STATES: prints the selected GPU nodes whose state matches the pattern STATES.
chosen_nodes() {
    sinfo --noheader --Node --format='%N %T %P %G' ${PARTITION:+"--partition=$PARTITION"} ${NODES:+"--nodes=$NODES"} |
        awk -v named="$PARTITION$NODES" -v states="$1" \
            '(named != "" || $3 ~ /\*$/) && $4 ~ /gpu/ && $2 ~ states {print $1}' | sort -uV
}

# conclude_if_overdue QUEUED_JOBS: concludes the last run if its follow-up job was dropped, or is past its deadline.
# Slurm does not hold a job to its deadline while it waits for another. Returns 1 if the last run still has time.
conclude_if_overdue() {
    local due run nodes
    { read -r due && read -r run && read -r nodes; } 2>/dev/null <"$state/unconcluded" || { [[ -z $1 ]]; return; }
    [[ -z $1 ]] || { [[ $due =~ ^[0-9]+$ ]] && (($(date +%s) > due)); } || return 1
    xargs -r scancel <<<"$1"
    say "the follow-up job of $run did not run, so that run is concluded now" >&2
    (GPU_PROBE_RUN=$run GPU_PROBE_NODES=$nodes conclude) 9>&-
    return 0
}

start() {
    local queued all nodes list node job
    flock --nonblock 9 || give_up 0 "another instance is already starting a run"
    GPU_PROBE_NO_RIGHTS=''
    if [[ $DRAIN == yes ]] && ! GPU_PROBE_NO_RIGHTS=$(with_words "$DRAIN_ARGS" "$GPU_PROBE" drain --check 2>&1 >/dev/null); then
        say "DRAIN=yes will not work: $GPU_PROBE_NO_RIGHTS" >&2
    fi
    export GPU_PROBE_NO_RIGHTS
    queued=$(squeue --noheader --me --all --name="$JOB_NAME" --states=PD,CF,R,S --format=%i) || give_up 3 "squeue failed"
    conclude_if_overdue "$queued" || give_up 0 "the last run is still in the queue"
    # A job that asks for a drained node would wait for ever.
    nodes=$(chosen_nodes '^(idle|allocated|mixed|completing|planned)[-+~#]?$') || give_up 3 "sinfo failed"
    all=$(if [[ -n $NODES ]]; then scontrol show hostnames "$NODES"; else chosen_nodes .; fi)
    GPU_PROBE_LEFT_OUT=$(grep -Fxv "$nodes" <<<"$all" | paste -sd,)
    GPU_PROBE_NODES=${all:+$(scontrol show hostlistsorted "${all//$'\n'/,}")}
    list=${nodes//$'\n'/,}
    "$GPU_PROBE" template sbatch >"$state/job.sbatch" || give_up 3 "cannot run $GPU_PROBE"
    GPU_PROBE_RUN=$RESULTS_DIR/not-started
    if [[ -z $nodes ]]; then
        say "no node with a GPU is in service" >&2
    elif [[ $MODE == job ]]; then
        job=$(submit "$SBATCH_ARGS" "$state/job.sbatch" --deadline="now+$DEADLINE" --nodes="$(wc -l <<<"$nodes")" \
            --nodelist="$(scontrol show hostlistsorted "$list")") && GPU_PROBE_RUN=$RESULTS_DIR/$job
    elif job=$(with_words "${PROBE_ARGS:-}" "$GPU_PROBE" plan --stages=node --nodes="$(scontrol show hostlistsorted "$list")" \
        --out="$RESULTS_DIR/sweep-$(date -u +%Y%m%d-%H%M%S)"); then
        GPU_PROBE_RUN=$job
        for node in $nodes; do
            SWEEP_DIR=$GPU_PROBE_RUN submit "$SBATCH_ARGS" "$state/job.sbatch" --deadline="now+$DEADLINE" --nodes=1 \
                --nodelist="$node" >/dev/null
        done
    fi
    export GPU_PROBE_RUN GPU_PROBE_LEFT_OUT GPU_PROBE_NODES
    [[ $GPU_PROBE_RUN != */not-started ]] || conclude 9>&- # Conclude here, as the follow-up job might not start either.
    printf '%s\n' "$(($(date +%s) + seconds_in_all))" "$GPU_PROBE_RUN" "$GPU_PROBE_NODES" >"$state/unconcluded"
    job=$(submit "$CONCLUDE_ARGS" "$self" --dependency=singleton --nodes=1 --deadline="now+${seconds_in_all}seconds") ||
        give_up 3 "cannot submit the follow-up job"
    say "submitted $GPU_PROBE_RUN, and job $job to conclude it"
}

conclude() {
    local run=$GPU_PROBE_RUN report=$state/report.txt verdict=incomplete bad='' waiting='' drained='' code dry=--dry-run
    [[ $DRAIN != yes || -n ${GPU_PROBE_NO_RIGHTS:-} ]] || dry=''
    [[ ! -e $run/manifest.json ]] ||
        drained=$(with_words "$DRAIN_ARGS" "$GPU_PROBE" drain "$run" --state="$state/drain.json" $dry 2>&1)
    "$GPU_PROBE" report "$run" --store ${GPU_PROBE_NODES:+"--drained=$GPU_PROBE_NODES"} >"$report"
    code=$?
    if [[ -s $report && $code != 2 ]]; then
        verdict=$(sed -nE '/^  "verdict": /{s/.*"(\w+)",?$/\1/p;q}' "$run/report.json")
        bad=$("$GPU_PROBE" report "$run" --format=bad-nodes)
        waiting=$("$GPU_PROBE" report "$run" --format=awaiting-repair)
    elif [[ -e $run/manifest.json ]]; then
        code=3
        echo "INCOMPLETE: the report of $run could not be made or stored: see $state/logs." >>"$report"
    else
        code=3 waiting=${GPU_PROBE_LEFT_OUT:+$(scontrol show hostlistsorted "$GPU_PROBE_LEFT_OUT")}
        echo "INCOMPLETE: no run in $run. It did not start, or not within $DEADLINE: see $state/logs." >"$report"
    fi
    {
        [[ -z $drained ]] || echo "$drained"
        [[ -z ${GPU_PROBE_NO_RIGHTS:-} ]] || echo "DRAIN=yes does not work: $GPU_PROBE_NO_RIGHTS"
        [[ -z ${GPU_PROBE_LEFT_OUT:-} ]] || echo "Left out, as not in service: $(scontrol show hostlistsorted "$GPU_PROBE_LEFT_OUT")"
    } >>"$report"
    cat "$report"
    notify "$verdict" "$bad" "$waiting"
    rm -f "$state/unconcluded"
    if [[ -n $KEEP_DAYS ]] && "$GPU_PROBE" prune "$RESULTS_DIR" --keep-days="$KEEP_DAYS"; then
        find "$state/logs" -name '*.out' -mtime +"$KEEP_DAYS" -delete
    fi
    if [[ -n $TEXTFILE_DIR ]]; then
        "$GPU_PROBE" report "$run" --format=prometheus --output="$TEXTFILE_DIR/gpu_probe.prom"
        [[ $? != 2 ]] || rm -f "$TEXTFILE_DIR/gpu_probe.prom" # An old pass must not hide a missing run.
        "$GPU_PROBE" history "$RESULTS_DIR" --format=prometheus --output="$TEXTFILE_DIR/gpu_probe_history.prom"
    fi
    exit "$code"
}

# notify VERDICT BAD_NODES AWAITING_REPAIR: runs NOTIFY on a change. If that fails, it is tried again after the next run.
notify() {
    local last now="$1 $2${3:+ awaiting $3}"
    last=$(cat "$state/last-told" 2>/dev/null)
    [[ -n $NOTIFY && $last != "$now" ]] || return 0
    if GPU_PROBE_VERDICT=$1 GPU_PROBE_BAD_NODES=$2 GPU_PROBE_AWAITING_REPAIR=$3 GPU_PROBE_LAST_VERDICT=${last%% *} \
        timeout -k 10 300 bash -c "$NOTIFY" <"$state/report.txt"; then
        printf %s "$now" >"$state/last-told"
    else
        say "the NOTIFY command failed" >&2
    fi
}

[[ $MODE =~ ^(job|sweep)$ ]] || give_up 2 "MODE must be job or sweep, not '$MODE'"
[[ $DRAIN =~ ^(yes|no)$ ]] || give_up 2 "DRAIN must be yes or no, not '$DRAIN'"
[[ $KEEP_DAYS =~ ^([1-9][0-9]*)?$ ]] || give_up 2 "KEEP_DAYS must be whole days, not '$KEEP_DAYS'"
[[ $CONCLUDE_SECONDS =~ ^[1-9][0-9]*$ ]] || give_up 2 "CONCLUDE_SECONDS must be whole seconds, not '$CONCLUDE_SECONDS'"
[[ ${DEADLINE,,} =~ ^([0-9]+)([smhdw]?)[a-z]*$ ]] || give_up 2 "DEADLINE must be like 90minutes or 12hours, not '$DEADLINE'"
declare -A seconds_in=([s]=1 [m]=60 [h]=3600 [d]=86400 [w]=604800)
seconds_in_all=$((10#${BASH_REMATCH[1]} * ${seconds_in[${BASH_REMATCH[2]:-s}]} + CONCLUDE_SECONDS))
RESULTS_DIR=$(realpath -ms -- "$RESULTS_DIR") self=$(realpath -- "$0") state=$RESULTS_DIR/.$JOB_NAME
mkdir -p "$state/logs" || give_up 2 "cannot create $state"
export RESULTS_DIR
[[ -z ${GPU_PROBE_RUN:-} ]] || conclude # This is the follow-up job.
# Under scrontab this runs in a job, whose size and options the new ones must not inherit.
for variable in "${!SLURM_@}"; do
    [[ $variable == SLURM_CONF* ]] || unset "$variable"
done
start 9>"$state/lock"
