"""Studies across processes: torchrun's ranks, and Slurm's jobs."""
