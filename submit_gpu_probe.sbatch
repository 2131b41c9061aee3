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
SWEEP_DIR=${SWEEP_DIR:-}                       # set by the acceptance script: join this run, with one node's checks

shopt -s nullglob
give_up() { printf 'gpu-probe: %s\nPROBE_RC=%s\nTRAIN_RC=%s\n' "$2" "$1" "$1"; exit "$1"; }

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
    mapfile -t words < <(sed -E '/^$/d; s/^(--config|--data[-_]path)=/\1\n/' <<<"$parsed")
    for ((i = 1; i < ${#words[@]}; i++)); do
        [[ ${words[i - 1]} =~ ^--(config|data[-_]path)$ ]] && words[i]=$(realpath -ms -- "${words[i]/#\~/$HOME}")
        [[ ${words[i - 1]} == --config ]] && mount_path "${words[i]}"
    done
}

# step SECONDS COUNT PLACE ARGUMENT...: runs one task on each of COUNT nodes, chosen by the srun options in PLACE.
# A lost node must neither end nor block the others. Steps would inherit an --export given to sbatch, and lose PATH.
step() {
    local place
    read -ra place <<<"$3"
    exec timeout -k 10 "$1" srun --overlap --whole --no-kill --kill-on-bad-exit=0 --wait=0 --export=ALL \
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

# on_every_node COMMAND...: runs COMMAND on the nodes that the job still holds, outside the container.
on_every_node() {
    local nodes
    nodes=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N)
    (step 60 "$(scontrol show hostnames "$nodes" | wc -l)" "--gres=none --nodelist=$nodes" "$@" </dev/null)
}

# reachable_nodes TRIES: prints the nodes on which a task starts. A node still in its Prolog needs several tries.
reachable_nodes() {
    local try heard=''
    for ((try = 0; try < $1; try++)); do
        heard+=$'\n'$(on_every_node printenv SLURMD_NODENAME) && break
    done
    awk 'NF {print $NF}' <<<"$heard" | sort -uV
}

is_ending() { [[ -n $last && $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) != RUNNING ]]; }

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
    answer=$("${start[@]}" gpu-probe batch "${probe_args[@]}" "${after[@]}" --last --out "$run" </dev/null)
}

# Asks gpu-probe what to run next: on the node that answered last time, or else on any node where its container starts.
ask() {
    local job node reachable=''
    is_ending || reachable=$(reachable_nodes $((${#helper} ? 1 : 3)))
    job=$(scontrol --details show job "$SLURM_JOB_ID"; echo "Reachable=${reachable//$'\n'/,}")
    for node in $(grep -Fx "$helper" <<<"$reachable") $(grep -Fxv -m 3 "$helper" <<<"${reachable:-$SLURMD_NODENAME}"); do
        is_ending && break
        # This step has no GPU, so Enroot's hook must not look for any.
        answer=$(NVIDIA_VISIBLE_DEVICES=void probe "$START_SECONDS" 1 "--gres=none --nodelist=$node" batch "${after[@]}" ${last:+"$last"} "${train_args[@]}" <<<"$job")
        case $? in 0) helper=$node; return ;; 2) give_up 2 "a setting is wrong: see above" ;; esac
    done
    ((${#after[@]})) && ask_here && return
    echo "INCOMPLETE: gpu-probe or its container did not start. No hardware is blamed." |
        if [[ -e $run/report.txt ]]; then cat; else tee "$run/report.txt"; fi
    give_up 3 "see above for why; 'gpu-probe report $run' judges any records"
}

# Pyxis may keep a named container after the job.
finish() {
    [[ $CONTAINER_RUNTIME != pyxis ]] || on_every_node enroot remove --force "pyxis_$container" &>/dev/null
    exit "$1"
}

# watch_stage NAME FOLDER SILENCE: ends a stage whose records stop growing, as srun waits for ever on a stopped task.
watch_stage() {
    local files sizes seen='' changed=$SECONDS idle_limit=$START_SECONDS
    while [[ -n $(jobs -pr) && -z $last ]] && ((SECONDS - changed <= idle_limit)); do
        sleep 1
        files=("$run/$2/$1".*.jsonl)
        sizes=$(stat -c %s / "${files[@]}" | tail -n +2)
        [[ $sizes == "$seen" ]] || seen=$sizes changed=$SECONDS
        ((${#files[@]} < tasks)) || idle_limit=$3
        [[ ! -e $run/$2/$1.over ]] || idle_limit=$(($3 < 15 ? $3 : 15)) # The nodes have already waited.
    done
    is_ending && return # Slurm has already signalled the tasks, and there is no time to wait for them.
    jobs -pr | xargs -r kill
    wait
}

image=$DOCKER_IMAGE container=gpu-probe-$SLURM_JOB_ID mounts=$CONTAINER_MOUNTS
case $CONTAINER_RUNTIME:$image in
none:*) ;;
pyxis:*.sqsh | apptainer:*.sif | pyxis:[/.]* | apptainer:[/.]*) image=$(realpath -ms -- "$image") ;;
pyxis:*) [[ $image == *#* || ! $image =~ ^[^/]*[.:][^/]*/[^/] ]] || image=${image/\//#} ;;
apptainer:*) [[ $image == *://* ]] || image=docker://$image ;;
*) give_up 2 "CONTAINER_RUNTIME must be pyxis, apptainer or none, not '$CONTAINER_RUNTIME'" ;;
esac
[[ $START_SECONDS =~ ^[1-9][0-9]*$ ]] || give_up 2 "START_SECONDS must be whole seconds"
run=$(realpath -ms -- "${SWEEP_DIR:-$RESULTS_DIR/$SLURM_JOB_ID}")
mkdir -p "$run" || give_up 2 "cannot create $run"
mount_path "${run%/*}"
probe_args=() train_args=() srun_args=() after=() last='' helper=''
split probe_args "$PROBE_ARGS"
split train_args "$TRAIN_ARGS"
split srun_args "$SRUN_ARGS"
# Each step names its own GPUs, and takes all the job's CPUs and memory on its nodes.
unset SLURM_GPUS SLURM_GPUS_PER_{NODE,TASK,SOCKET} SLURM_{CPUS,MEM}_PER_GPU SLURM_TRES_PER_TASK
if [[ -n $SWEEP_DIR ]]; then
    (probe 0 1 "--gres=gpu:${SLURM_GPUS_ON_NODE:-0} --nodelist=$SLURMD_NODENAME" node </dev/null)
    finish $?
fi
# Slurm reuses job ids. An old run must not be reported in place of one that does not start.
if [[ -e $run/manifest.json ]]; then
    earlier=$run/attempt-$(sed -nE 's/^  "attempt": "([^/]*)",$/\1/p' "$run/manifest.json")
    { mkdir -p "$earlier" && mv -f "$run"/report.* "$run/manifest.json" "$earlier"; } || give_up 2 "cannot write $run"
fi
trap 'last=--last' TERM # On scancel, or shortly before the time limit, report the results so far.

# gpu-probe answers with instructions, which start with "@", and finally with the report.
while :; do
    ask
    tasks=0
    while IFS= read -r line; do
        read -ra order <<<"${line#"${line%%@*}"}" # This skips the label that srun adds if SRUN_ARGS has --label.
        case ${order[0]} in
        @mount) mkdir -p "${line#*@mount }" 2>/dev/null; mount_path "${line#*@mount }" ;;
        @srun)
            command=("${order[1]}")
            [[ ${order[1]} != train ]] || command+=("${train_args[@]}")
            probe $((START_SECONDS + order[2])) "${order[3]}" "${order[*]:4}" "${command[@]}" </dev/null >/dev/null &
            ((tasks += order[3])) ;;
        @watch) watch_stage "${order[@]:1}"; after=(--after "${order[1]}") ;;
        @exit) finish "${order[1]}" ;;
        *) printf '%s\n' "$line" ;;
        esac
    done <<<"$answer"
    ((tasks > 0)) || give_up 3 "INCOMPLETE: the image's gpu-probe gave no instructions. No hardware is blamed."
done
