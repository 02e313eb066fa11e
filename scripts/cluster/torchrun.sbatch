#!/bin/bash
# One study across several nodes, requeued until it is done:
#     sbatch scripts/cluster/torchrun.sbatch configs/wdbc_mlp.yaml runs/wdbc [KEY=VALUE ...]
# Submit it from an environment that has fa-torch. Options given to sbatch replace those below; for GPUs,
# add --gpus-per-node=4. The run folder must be on a file system that all nodes share.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

config=$1 out=$2
shift 2
ranks=${SLURM_GPUS_ON_NODE:-$SLURM_CPUS_PER_TASK}
export OMP_NUM_THREADS=$((SLURM_CPUS_PER_TASK > ranks ? SLURM_CPUS_PER_TASK / ranks : 1))

# The warning reaches only this shell. Pass it on as SIGTERM, which torchrun hands to every worker.
warned=
trap 'warned=yes; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1):$((20000 + SLURM_JOB_ID % 20000))" \
    -m fa_torch train "$config" --out "$out" "$@" &
wait $!
status=$?
if [ -n "$warned" ]; then
    wait  # The trap cut the first wait short. The workers are still saving.
    [ -f "$out/summary.json" ] || scontrol requeue "$SLURM_JOB_ID"
    exit 0
fi
exit $status
