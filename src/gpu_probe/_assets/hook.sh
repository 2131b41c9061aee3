#!/bin/bash
# Runs the passive checks as a Slurm hook. Set it in slurm.conf as HealthCheckProgram, Prolog or Epilog, or all three.
# It always exits 0, since a failed Prolog or Epilog drains its node with no safety limit and no useful reason.

# Edit these. Slurm gives a hook almost no environment.
GPU_PROBE=/opt/gpu-probe/bin/gpu-probe   # the install without torch
CONFIG=                                  # a site config; set gpus_per_node in it, so that a missing GPU fails
DRAIN=no                                 # yes: drain the node if it fails. no: only log that
MAX_SHARE=10%                            # the largest share of the cluster's nodes that gpu-probe may drain
STATE_DIR=/var/lib/gpu-probe             # on the node: the last report, and the last run that did not pass
TEXTFILE_DIR=                            # node_exporter's textfile folder, for Prometheus
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin  # must have sinfo and scontrol

check() {
    local run code dry=--dry-run
    mkdir -p "$STATE_DIR" && run=$(mktemp -d "$STATE_DIR/run.XXXXXX") || return
    # Check the whole node, and not only one job's share of it.
    unset CUDA_VISIBLE_DEVICES SLURM_JOB_ID SLURM_GPUS_ON_NODE SLURM_STEP_ID
    # Slurm kills a HealthCheckProgram after 60 s.
    timeout -k 3 25 "$GPU_PROBE" node --level=passive --share-gpus --expected-nodes="$SLURMD_NODENAME" \
        ${CONFIG:+"--config=$CONFIG"} --out="$run" >"$run.txt" 2>&1
    code=$?
    [[ $DRAIN != yes ]] || dry=''
    ((code == 0)) || timeout 20 "$GPU_PROBE" drain "$run" --max-share="$MAX_SHARE" $dry >>"$run.txt" 2>&1
    [[ -z $TEXTFILE_DIR ]] || timeout 8 "$GPU_PROBE" report "$run" --format=prometheus --output="$TEXTFILE_DIR/gpu_probe_passive.prom"
    if ((code)); then
        grep -vE '^[0-9]{4}-[0-9]{2}-' "$run.txt" | logger -t gpu-probe
        rm -rf "$STATE_DIR/last-problem"
        mv -T "$run" "$STATE_DIR/last-problem"
    fi
    mv -f "$run.txt" "$STATE_DIR/last.txt"
    rm -rf "$run"
}

export PATH SLURMD_NODENAME=${SLURMD_NODENAME:-${HOSTNAME%%.*}}
(check) </dev/null >/dev/null 2>&1
exit 0
