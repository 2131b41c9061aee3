#!/bin/bash
# Checks every node and the fabric, trains across the nodes that passed, and reports. Give the size when you submit:
#   sbatch --nodes=4 --gpus-per-node=8 submit_gpu_probe.sbatch
# Exit: 0 pass, 1 fail, 2 wrong setting, 3 incomplete.
#
#SBATCH --job-name=gpu-probe
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-gpu=4
#SBATCH --mem-per-gpu=16G
#SBATCH --time=60
#SBATCH --signal=B:TERM@60
#SBATCH --no-kill
#SBATCH --no-requeue

# Edit these, or set them in the environment of sbatch.
DOCKER_IMAGE=${DOCKER_IMAGE:-gpu-probe.sqsh}   # a .sqsh or .sif file, or registry/path:tag
CONTAINER_RUNTIME=${CONTAINER_RUNTIME:-pyxis}  # pyxis, apptainer, or none (gpu-probe from PATH)
RESULTS_DIR=${RESULTS_DIR:-gpu-probe-results}  # on storage that all nodes share
PROBE_ARGS=${PROBE_ARGS:-}                     # for every stage: --level quick --config site.toml
TRAIN_ARGS=${TRAIN_ARGS:-}                     # for training: --data_path /shared/cifar10
CONTAINER_MOUNTS=${CONTAINER_MOUNTS:-}         # SRC:DST,... besides the results, config and data paths
SRUN_ARGS=${SRUN_ARGS:-}                       # for every srun
START_SECONDS=${START_SECONDS:-900}            # how long a container may take to start
STORAGE_SECONDS=${STORAGE_SECONDS:-90}         # how long the results storage may stall
SWEEP_DIR=${SWEEP_DIR:-}                       # set by the acceptance script: join this run, with one node's checks

shopt -s nullglob
give_up() { printf 'gpu-probe: %s\nPROBE_RC=%s\nTRAIN_RC=%s\n' "$2" "$1" "$1"; exit "$1"; }
job_field() { squeue --noheader --jobs="$SLURM_JOB_ID" --format="$1"; }

# Mounts a path under its own name.
mount_path() {
    [[ $CONTAINER_RUNTIME != none ]] || return 0
    [[ $1 != *[,:]* && $CONTAINER_RUNTIME$1 != pyxis*\ * ]] || give_up 2 "$CONTAINER_RUNTIME cannot mount '$1'"
    [[ ! -e $1 || ,$mounts, == *",$1:$1,"* ]] || mounts+=${mounts:+,}$1:$1
}

# split ARRAY TEXT: splits TEXT into words, honouring quotes. Paths become absolute, as the container starts elsewhere.
split() {
    local -n words=$1
    local i parsed
    parsed=$(xargs -r printf '%s\n' <<<"$2") || give_up 2 "cannot split: $2"
    # No process substitution here: bash 5.2 can miss its end, and a later `wait` then never returns.
    parsed=$(sed -E '/^$/d; s/^(--config|--data[-_]path)=/\1\n/' <<<"$parsed")
    [[ -z $parsed ]] || mapfile -t words <<<"$parsed"
    for ((i = 1; i < ${#words[@]}; i++)); do
        [[ ${words[i - 1]} =~ ^--(config|data[-_]path)$ ]] && words[i]=$(realpath -ms -- "${words[i]/#\~/$HOME}")
        [[ ${words[i - 1]} == --config ]] && mount_path "${words[i]}"
    done
}

# end_after SECONDS PID: this counts its own sleeps, as the clock goes on while a job is suspended.
end_after() {
    local waited
    for ((waited = 0; waited < $1 + 10; waited++)); do
        kill -0 "$2" || return
        ((waited != $1)) || kill "$2"
        sleep 1
    done
    kill -KILL "$2"
}

# step SECONDS COUNT PLACE ARGUMENT...: becomes an srun of one task on each of COUNT nodes, chosen by the options in PLACE.
# A lost node must neither end nor block the others. Steps would inherit an --export given to sbatch, and lose PATH.
step() {
    local place srun=$BASHPID
    read -ra place <<<"$3"
    if (($1)); then end_after "$1" "$srun" </dev/null &>/dev/null & fi
    exec srun --overlap --whole "${unbound[@]}" --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL \
        --nodes="$2" --ntasks="$2" --ntasks-per-node=1 "${place[@]}" "${srun_args[@]}" "${@:4}"
}

# probe SECONDS COUNT PLACE COMMAND ARGUMENT...: runs gpu-probe in a job step.
probe() {
    local start=(/usr/bin/env)
    case $CONTAINER_RUNTIME in
    pyxis) start=(--container-image="$image" --container-name="$container" --container-mounts="$mounts"
        --no-container-entrypoint /usr/bin/env) ;;
    apptainer) start+=(apptainer exec --nv --bind "$mounts" "$image") ;;
    esac
    step "${@:1:3}" "${start[@]}" gpu-probe "$4" "${probe_args[@]}" "${@:5}" --out "$run"
}

# on_every_node SECONDS COMMAND...: runs COMMAND on the nodes that the job still holds, outside the container.
on_every_node() {
    local nodes
    nodes=$(job_field %N)
    (step "$1" "$(scontrol show hostnames "$nodes" | wc -l)" "--gres=none --nodelist=$nodes" "${@:2}" </dev/null)
}

# reachable_nodes TRIES: prints the nodes on which a task starts. A node still in its Prolog needs several tries.
reachable_nodes() {
    local try heard=''
    for ((try = 0; try < $1; try++)); do
        heard+=$'\n'$(on_every_node 60 printenv SLURMD_NODENAME) && break
    done
    awk 'NF {print $NF}' <<<"$heard" | sort -uV
}

is_ending() { [[ -n $last && $(job_field %T) != RUNNING ]]; }

# Prints why the job has been signalled. The signal of --signal comes up to two minutes before the time limit.
why_ending() {
    local job
    [[ -n $last ]] || return
    job=$(scontrol show job "$SLURM_JOB_ID")
    if [[ $job =~ JobState=TIMEOUT|Reason=TimeLimit || ($job == *JobState=RUNNING* && $(job_field %L) =~ ^[0-2]:..$) ]]; then
        echo Ending=time-limit
    elif [[ $job =~ JobState=PREEMPTED|\ PreemptTime=[0-9] ]]; then
        echo Ending=preempted
    else
        echo Ending=cancelled
    fi
}

# attempt_of RUN_DIR: prints the folder of the run's current attempt.
attempt_of() { echo "$1/attempt-$(sed -nE 's/^  "attempt": "([^/]*)",$/\1/p' "$1/manifest.json")"; }

# watch_batch_host STATE_FILE: runs on another node. With --no-kill, Slurm lets a job outlive its batch host.
# A beat counts as missed only if this node reaches both the storage and Slurm.
watch_batch_host() {
    local state before='' missed=0
    while ((missed < 9)) && sleep 10; do
        state=$(cat "$1" 2>/dev/null) && [[ -n $state && $state == "$before" && -n $(job_field %T) ]] && ((++missed)) || missed=0
        before=$state
    done
    touch "$(attempt_of "${1%/*}")/stopped.batch-host-lost"
    scancel "$SLURM_JOB_ID"
}

# start_watchers NODES: has two of them watch this host. Never in a pre-flight, whose job is not ours to cancel.
start_watchers() {
    local node others
    [[ $0 == */slurm_script ]] || return 0
    others=$(grep -Fxv -m 2 "$SLURMD_NODENAME" <<<"$1")
    for node in $others; do
        [[ -z ${watchers[$node]:-} ]] || continue
        step 0 1 "--gres=none --nodelist=$node" /usr/bin/env bash -c \
            "$(declare -f job_field attempt_of watch_batch_host); watch_batch_host \"\$0\"" "$state_file" </dev/null &>/dev/null &
        watchers[$node]=$!
        disown
    done
}

# Runs on a node, and removes this job's container and those of jobs that have ended. Pyxis may keep them for ever.
remove_containers() {
    local name ours queued
    ours=$(enroot list | grep -E '^pyxis_([0-9]+_)?gpu-probe-[0-9]+$') || return 0
    for name in $ours; do
        if [[ ${name##*-} != "$SLURM_JOB_ID" ]]; then
            queued=${queued-$(squeue --noheader --all --me --format=%A || echo unknown)}
            ! grep -qFx -e "${name##*-}" -e unknown <<<"$queued" || continue
        fi
        enroot remove --force "$name"
    done
}

# A job that is being ended can start no step. The next job removes what it leaves on the other nodes.
clear_containers() {
    [[ $CONTAINER_RUNTIME == pyxis ]] || return 0
    if is_ending; then
        remove_containers
    else
        on_every_node 120 /usr/bin/env bash -c "$(declare -f remove_containers); remove_containers"
    fi &>/dev/null
}

# A cancelled or timed-out job can start no step, and has only KillWait left. So the report is made on this host.
ask_here() {
    local start=() name source target flags
    case $CONTAINER_RUNTIME in
    pyxis) if ! command -v gpu-probe >/dev/null; then
        name=$(enroot list | grep -m 1 "_$container\$") # Pyxis may have put the job's id before it.
        start=(env NVIDIA_VISIBLE_DEVICES=void enroot start)
        while IFS=: read -rd, source target flags; do # Enroot takes each as a line of fstab.
            [[ ! -e $source ]] || start+=(--mount "$source:${target:-$source}:none:x-create=auto,rbind${flags:+,${flags//+/,}}")
        done <<<"$mounts,"
        start+=("${name:-pyxis_$container}")
    fi ;;
    apptainer) start=(apptainer exec --bind "$mounts" "$image") ;;
    esac
    answer=$("${start[@]}" gpu-probe batch "${probe_args[@]}" "${after[@]}" --last --out "$run" <<<"$(news)")
}

# Prints what gpu-probe cannot find in the run folder.
news() { why_ending; grep -a '@stopped ' "/dev/fd/$stopped"; }

# Asks gpu-probe what to run next: on the node that answered last time, or else on any node where its container starts.
ask() {
    local job node reachable='' why='gpu-probe or its container did not start'
    is_ending || reachable=$(reachable_nodes $((${#helper} ? 1 : 3)))
    start_watchers "$reachable"
    ((${#after[@]})) || clear_containers
    job=$(scontrol --details show job "$SLURM_JOB_ID"; echo "Reachable=${reachable//$'\n'/,}"; news)
    for node in $(grep -Fx "$helper" <<<"$reachable") $(grep -Fxv -m 3 "$helper" <<<"${reachable:-$SLURMD_NODENAME}"); do
        is_ending && break
        # This step has no GPU, so Enroot's hook must not look for any.
        answer=$(NVIDIA_VISIBLE_DEVICES=void probe "$START_SECONDS" 1 "--gres=none --nodelist=$node" batch "${after[@]}" ${last:+"$last"} "${train_args[@]}" <<<"$job")
        case $? in
        0) helper=$node; return ;;
        2) give_up 2 "a setting is wrong, or the run folder cannot be written: see above" ;;
        3) [[ $answer != *@stopped* ]] || why='the results storage stalled' ;;
        esac
    done
    ((${#after[@]})) && ask_here && return
    [[ -z $last ]] || why="the job was ended ($(why_ending | cut -d= -f2)) before it could report"
    echo "INCOMPLETE: $why. No hardware is blamed." |
        if [[ -e $run/report.txt ]]; then cat; else tee "$run/report.txt"; fi
    give_up 3 "see above for why; 'gpu-probe report $run' judges any records"
}

# watch_stage NAME FOLDER SILENCE: ends a stage whose records stop growing, as srun waits for ever on a stopped task.
watch_stage() {
    local files sizes seen='' idle=0 idle_limit=$START_SECONDS
    while [[ -n $(jobs -pr) && -z $last ]] && ((idle++ <= idle_limit)); do
        sleep 1
        files=("$run/$2/$1".*.jsonl)
        sizes=$(stat -c %s / "${files[@]}" | tail -n +2)
        [[ $sizes == "$seen" ]] || seen=$sizes idle=0
        ((${#files[@]} < tasks)) || idle_limit=$(($3 * 5 / 4 + 10)) # A node whose storage has stalled gets time to say so.
        [[ ! -e $run/$2/$1.over ]] || idle_limit=$(($3 < 15 ? $3 : 15)) # The nodes have already waited.
    done
    is_ending && return # Slurm has already signalled the tasks, and there is no time to wait for them.
    jobs -pr | xargs -r kill
    wait
}

# One node's part of a sweep. It goes on until the time limit itself, as it has no report to write.
join_sweep() {
    clear_containers
    ! grep -qE '"device": "(cpu|mps)"' "$run/manifest.json" || export NVIDIA_VISIBLE_DEVICES=void
    (probe 0 1 "--gres=gpu:${SLURM_GPUS_ON_NODE:-0} --nodelist=$SLURMD_NODENAME" node </dev/null)
}

# gpu-probe answers with instructions, which start with "@", and finally with the report.
follow_instructions() {
    local line order command
    while :; do
        ask
        tasks=0
        : >"/dev/fd/$stopped"
        while IFS= read -r line; do
            read -ra order <<<"${line#"${line%%@*}"}" # This skips the label that srun adds if SRUN_ARGS has --label.
            case ${order[0]} in
            @mount) mkdir -p "${line#*@mount }" 2>/dev/null; mount_path "${line#*@mount }" ;;
            @srun)
                command=("${order[1]}")
                [[ ${order[1]} != train ]] || command+=("${train_args[@]}")
                probe $((START_SECONDS + order[2])) "${order[3]}" "${order[*]:4}" "${command[@]}" </dev/null >>"/dev/fd/$stopped" &
                ((tasks += order[3])) ;;
            @watch) watch_stage "${order[@]:1}"; after=(--after "${order[1]}") ;;
            @exit) exit "${order[1]}" ;;
            *) printf '%s\n' "$line" ;;
            esac
        done <<<"$answer"
        ((tasks > 0)) || give_up 3 "INCOMPLETE: the image's gpu-probe gave no instructions. No hardware is blamed."
    done
}

# Does all that can block on the results storage.
run_job() {
    local earlier
    trap 'last=--last' TERM # On scancel, or shortly before the time limit, report the results so far.
    mkdir -p "$run" || give_up 2 "cannot create $run"
    mount_path "${run%/*}"
    split probe_args "$PROBE_ARGS"
    split train_args "$TRAIN_ARGS"
    split srun_args "$SRUN_ARGS"
    # Slurm may bind a node's one task, and so all its workers, to one CPU. Where it cannot, srun warns of this option.
    [[ $(scontrol show config) =~ TaskPlugin\ +=\ (task/none|\(null\)) ]] || unbound=(--cpu-bind=none)
    trap clear_containers EXIT
    [[ -z $SWEEP_DIR ]] || { join_sweep; exit; }
    # Slurm reuses job ids. An old run must not be reported in place of one that does not start.
    if [[ -e $run/manifest.json ]]; then
        earlier=$(attempt_of "$run")
        { mkdir -p "$earlier" && mv -f "$run"/report.* "$run/manifest.json" "$earlier"; } || give_up 2 "cannot write $run"
    fi
    { earlier=$(mktemp || mktemp -p /dev/shm) && exec {stopped}<"$earlier" && rm "$earlier"; } || give_up 2 "cannot write /tmp"
    export GPU_PROBE_BATCH_JOB=1
    follow_instructions
}

is_running() { kill -0 "$1" 2>/dev/null; }
nap() { sleep "$1" & wait $!; }

# briefly COMMAND...: runs COMMAND, but does not wait for it if it blocks.
briefly() {
    local pid tick
    "$@" &
    pid=$!
    for ((tick = 0; tick < 50; tick++)); do is_running "$pid" && nap 0.1 || return 0; done
}

# Waits for the job's work without touching the storage, and shows that this host is alive.
guard() {
    local tick=0 writer='' caller='' stalled=0 state=running heard
    exec {log}>&1 &>/dev/null # Even a message of bash itself would block, if the log is on the same storage.
    printf -v heard '%(%s)T' -1
    trap 'kill -TERM "$work"; STORAGE_SECONDS=$((STORAGE_SECONDS < 20 ? STORAGE_SECONDS : 20))' TERM INT
    if [[ $0 == */slurm_script ]]; then
        trap 'state=suspended tick=0' TSTP # Slurm sends this two seconds before it stops the job.
        trap 'state=running tick=0' CONT
    fi
    while is_running "$work"; do
        # The time in the file stands still if this host cannot reach Slurm.
        if ((tick % 75 == 0)) && ! is_running "$caller"; then
            [[ -z $caller ]] || ! wait "$caller" || printf -v heard '%(%s)T' -1
            job_field %T &
            caller=$!
        fi
        if is_running "$writer"; then
            ((++stalled < 5 * STORAGE_SECONDS)) || end_at_stall
        elif ((tick % 25 == 0)); then
            write_state "$state" "$heard" &
            writer=$! stalled=0
        fi
        ((tick++))
        nap 0.2
    done
    briefly remove_state "$writer"
    wait "$work"
}

# write_state STATE TIME: writes in place, which also works on a full disk.
write_state() { mkdir -p "$run" && printf '%-12s %12s\n' "$1" "$2" | dd of="$state_file" conv=notrunc,fsync status=none; }

# remove_state PID_OF_ITS_WRITER
remove_state() {
    while is_running "$1"; do sleep 0.1; done
    rm -f "$state_file"
}

# The job's log may be on the same storage, so the reason also goes to the job's comment and to syslog.
end_at_stall() {
    local why="INCOMPLETE: the results storage has not answered for $STORAGE_SECONDS s: $run. No hardware is blamed."
    kill -STOP "$work"
    pkill -P "$work"
    kill -KILL "$work"
    [[ $0 != */slurm_script ]] || briefly scontrol update JobId="$SLURM_JOB_ID" Comment="gpu-probe: $why"
    briefly logger -t gpu-probe "job $SLURM_JOB_ID: $why"
    briefly give_up 3 "$why" >&"$log"
    exit 3
}

image=$DOCKER_IMAGE container=gpu-probe-$SLURM_JOB_ID mounts=$CONTAINER_MOUNTS
case $CONTAINER_RUNTIME:$image in
none:*) ;;
pyxis:*.sqsh | apptainer:*.sif | pyxis:[/.]* | apptainer:[/.]*) image=$(realpath -ms -- "$image") ;;
pyxis:*) [[ $image == *#* || ! $image =~ ^[^/]*[.:][^/]*/[^/] ]] || image=${image/\//#} ;;
apptainer:*) [[ $image == *://* ]] || image=docker://$image ;;
*) give_up 2 "CONTAINER_RUNTIME must be pyxis, apptainer or none, not '$CONTAINER_RUNTIME'" ;;
esac
export GPU_PROBE_RUNTIME=$CONTAINER_RUNTIME GPU_PROBE_IMAGE_NAME=$image # The report names them.
[[ $CONTAINER_RUNTIME != none ]] || GPU_PROBE_IMAGE_NAME=''
[[ $START_SECONDS =~ ^[1-9][0-9]*$ ]] || give_up 2 "START_SECONDS must be whole seconds"
[[ $STORAGE_SECONDS =~ ^[1-9][0-9]*$ ]] || give_up 2 "STORAGE_SECONDS must be whole seconds"
run=$(realpath -ms -- "${SWEEP_DIR:-$RESULTS_DIR/$SLURM_JOB_ID}")
state_file=$run/job${SWEEP_DIR:+.$SLURMD_NODENAME}.state
probe_args=() train_args=() srun_args=() unbound=() after=() last='' helper=''
declare -A watchers
# Each step names its own GPUs, and takes all the job's CPUs and memory on its nodes. srun would obey these variables,
# which come from the options of sbatch, or from another job inside which this one was submitted.
for variable in "${!SLURM_@}" "${!SRUN_@}"; do
    [[ ! $variable =~ _(GPUS|HINT|EXACT|EXCLUSIVE|OVERCOMMIT|DISTRIBUTION|GRES.*|(N?TASKS|CPUS|GPUS|MEM|TRES|THREADS)_PER_.*|.*_BIND.*)$ ]] ||
        [[ $variable =~ ^SLURM_(JOB_|TASKS_PER_NODE) ]] || unset "$variable"
done
run_job &
work=$!
guard
