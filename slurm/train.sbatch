#!/bin/bash
# Runs any training script on one node or many. Five minutes before the time limit the run saves, and the job is
# queued again until the run is finished. With the environment active:
#
#   sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 64 --mem 0 --time 8:00:00 slurm/train.sbatch \
#       train_cosyvoice --config cosyvoice/finetune --train_data /shared/corpus --output_dir /shared/run
#
# The path of your own script, such as my_train_llm.py, may stand in place of the name. Every node must see it.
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

# The early signal comes to this shell alone, and may come before the step exists.
warned=false
terminated=false
trap 'warned=true' USR1
trap 'terminated=true' TERM # the ranks get it too; leaving now would end the job under their save

# One task of an array has the array's own id, which names all its tasks.
job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

describe_job() {
    scontrol show job "$job" || true
}

# Sites that do not manage GPUs through SLURM leave SLURM_GPUS_ON_NODE unset.
count_gpus() {
    if [[ -n ${SLURM_GPUS_ON_NODE:-} ]]; then
        echo "$SLURM_GPUS_ON_NODE"
    elif [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
        tr , '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -cE '^([0-9]|GPU-|MIG-)' || true
    else
        nvidia-smi -L 2>/dev/null | grep -c '^GPU ' || true
    fi
}

# Seconds from the early signal to the time limit. As for sbatch, its flags win over its variables, and those over
# the batch file. Only the newest SLURM, or one with accounting, shows the flags.
signal_lead() {
    local source submit_line
    submit_line=$(describe_job | sed -n 's/^ *SubmitLine=//p')
    if [[ -z $submit_line ]]; then
        submit_line=$(timeout 10 sacct --jobs "$job" -XnP --format SubmitLine 2>/dev/null || true)
    fi
    for source in "$submit_line" "${SBATCH_SIGNAL:+--signal=$SBATCH_SIGNAL}" "$(grep '^#SBATCH' "$0")"; do
        if [[ $source =~ --signal[=\ ][A-Za-z0-9:]+(@([0-9]+))? ]]; then
            echo "${BASH_REMATCH[2]:-60}"
            return
        fi
    done
}

requeue() {
    if ((${SLURM_RESTART_COUNT:-0} >= ${MAX_REQUEUES:-100})); then
        echo "$1, but the job was queued MAX_REQUEUES times already. Is --time too short?" >&2
        return 1
    fi
    echo "$1; queueing job $job again."
    scontrol requeue "$job"
}

# For a save that outlasts the signal's lead, or a signal that never came.
requeued=false
requeue_if_out_of_time() {
    if ! $requeued && [[ $(describe_job) == *" Reason=TimeLimit "* ]]; then
        requeued=true
        requeue "The time limit came before the run had stopped" || true
    fi
}

readonly REQUEUE_STATUS=75
gpus=$(count_gpus)
processes_per_node=${PROCESSES_PER_NODE:-$((gpus > 0 ? gpus : 1))}
echo "Starting $processes_per_node process(es) on each of $SLURM_JOB_NUM_NODES node(s) with $gpus GPU(s)." \
    "PROCESSES_PER_NODE changes that."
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
TRAINYARD_SIGNAL_LEAD=${TRAINYARD_SIGNAL_LEAD:-$(signal_lead)} # the run warns of saves that take longer
export TRAINYARD_SIGNAL_LEAD

# `trainyard` takes the node's rank from SLURM_NODEID. The ranks end each other after a failure, so srun need not:
# it would also kill them for a node that leaves with REQUEUE_STATUS. container.sbatch sets `container`.
# shellcheck disable=SC2154
srun --ntasks-per-node=1 --kill-on-bad-exit=0 --wait=300 ${container[@]+"${container[@]}"} \
    trainyard "${launcher_flags[@]}" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    if $terminated; then
        terminated=false
        requeue_if_out_of_time # SLURM kills this shell soon, so it cannot wait for the run
    elif $warned && [[ -n ${TRAINYARD_WARNING_FILE:-} ]]; then
        touch "$TRAINYARD_WARNING_FILE" || true
    elif $warned && ! $requeued; then
        scancel --signal=USR1 "$job" || true
        sleep 4 || true
    fi
    sleep 1 || true
done
status=0
wait "$step" || status=$?
requeue_if_out_of_time

# 138 and 143 are death by SIGUSR1 and SIGTERM, which came while the step was still starting.
if $requeued; then
    exit 0
elif ((status == REQUEUE_STATUS)) || { $warned && ((status == 138)); }; then
    requeue "The run has stopped cleanly"
    exit 0
elif ((status == 0 || status == 143)) && [[ $(describe_job) =~ JobState=RUNNING.*\ PreemptTime=[0-9] ]]; then
    # Older SLURM would take the job for finished. Newer counts a failed launch, and holds it after MaxBatchRequeue.
    requeue "The run was preempted"
    exit 0
fi
exit "$status"
