#!/bin/bash
# Runs any training script on one node or many. Five minutes before the time limit the run saves, and the job is
# queued again until the run is finished. With the environment active:
#
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 64 --time 8:00:00 slurm/train.sbatch \
#       train_cosyvoice --config cosyvoice/finetune --train_data /shared/corpus --output_dir /shared/run
#
#SBATCH --job-name=trainyard
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# == 0)); then
    echo "usage: sbatch [sbatch flags] slurm/train.sbatch SCRIPT [script flags]" >&2
    exit 2
fi

readonly REQUEUE_STATUS=75
processes_per_node=${PROCESSES_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
launcher_flags=(
    --num_machines "$SLURM_JOB_NUM_NODES"
    --num_processes $((SLURM_JOB_NUM_NODES * processes_per_node))
    --main_process_ip "${MASTER_ADDR:-$first_node}"
    --main_process_port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
    --requeue_status "$REQUEUE_STATUS"
)
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # SLURM 22.05 and later do not pass it on to srun
fi

# The early signal comes to this shell alone, and may come before the step exists.
warned=false
trap 'warned=true' USR1
trap : TERM # on preemption the ranks get it too; leaving now would end the job under their save

# `trainyard` takes the node's rank from SLURM_NODEID. The ranks end each other after a failure, so srun need not:
# it would also kill them for a node that leaves with REQUEUE_STATUS. container.sbatch sets `container`.
# shellcheck disable=SC2154
srun --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=300 ${container[@]+"${container[@]}"} \
    trainyard "${launcher_flags[@]}" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    if $warned; then
        scancel --signal=USR1 "$SLURM_JOB_ID" || true
        sleep 4 || true
    fi
    sleep 1 || true
done
status=0
wait "$step" || status=$?

# 138 is death by SIGUSR1, which came while the step was still starting.
if ((status == REQUEUE_STATUS)) || { $warned && ((status == 138)); }; then
    if ((${SLURM_RESTART_COUNT:-0} >= ${MAX_REQUEUES:-100})); then
        echo "The run has stopped cleanly, but was queued MAX_REQUEUES times already. Is --time too short?" >&2
        exit 1
    fi
    echo "The run has stopped cleanly; queueing job $SLURM_JOB_ID again."
    scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
exit "$status"
