#!/bin/bash
# train.sbatch inside a container: Apptainer for a .sif image, Pyxis for any other. Submit it from the folder that
# holds slurm/, or name that folder's slurm/ in TRAINYARD_SLURM_DIR.
#
#   IMAGE=/shared/trainyard.sif MOUNTS=/shared sbatch --nodes 2 --gpus-per-node 8 --cpus-per-task 64 --mem 0 \
#       --time 8:00:00 slurm/container.sbatch \
#       train_cosyvoice --train_data /shared/corpus --cache_dir /shared/cache --output_dir /shared/run
#
# A script of your own must lie below this folder, or below one of MOUNTS.
#
#SBATCH --job-name=trainyard
#SBATCH --ntasks-per-node=1
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

: "${IMAGE:?name the container image in IMAGE}"
mounts=$PWD${MOUNTS:+,$MOUNTS}
# The image's own cache folders are read-only or private to a node here.
cache=${TRAINYARD_CACHE:-$PWD/.cache/trainyard}
# It holds the data. Only a folder that is named, and exists, may be shared.
if [[ -z ${TRAINYARD_CACHE:-} || ! -d $cache ]]; then
    mkdir -p "$cache"
    chmod 700 "$cache"
fi
# Moving HF_HOME must not lose the token of `hf auth login`, which lies in the usual one.
token=${HF_TOKEN_PATH:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/token}
if [[ -f $token ]]; then
    mounts+=,$token
elif [[ -z ${HF_TOKEN_PATH:-} ]]; then
    token=${HF_HOME:-$cache/huggingface}/token
fi
caches=(env "TRAINYARD_CACHE=$cache" "HF_HOME=${HF_HOME:-$cache/huggingface}" "HF_TOKEN_PATH=$token"
    "XDG_CACHE_HOME=$cache" "TRITON_CACHE_DIR=$cache/triton" "TORCH_EXTENSIONS_DIR=$cache/torch_extensions")

# shellcheck disable=SC2034
if [[ $IMAGE == *.sif ]]; then
    # Some sites signal every process of a step, and SIGUSR1 would kill the one that serves the image's files.
    # So the early warning reaches `trainyard` as a file.
    export TRAINYARD_WARNING_FILE=$cache/.warned-$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}
    trap 'rm -f "$TRAINYARD_WARNING_FILE"' EXIT
    container=(apptainer exec --nv --bind "$mounts" "$IMAGE" "${caches[@]}")
else
    container=(--container-image="$IMAGE" --container-mounts="$mounts" --container-workdir="$PWD" "${caches[@]}")
fi

# SLURM runs a copy of this file, so its neighbour cannot be found through $0.
# shellcheck source=slurm/train.sbatch
source "${TRAINYARD_SLURM_DIR:-$SLURM_SUBMIT_DIR/slurm}/train.sbatch"
