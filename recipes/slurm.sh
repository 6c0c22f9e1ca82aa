#!/bin/sh
# One run across the nodes of a Slurm job. Submit it with Saltstream's Python active, from a folder that all nodes share:
#
#   sbatch --nodes=4 --gpus-per-node=8 --time=4:00:00 recipes/slurm.sh CONFIG.toml [key=value ...]
#
# Flags given to sbatch override those below. docs/clusters.md has the rest.

#SBATCH --job-name=saltstream
#SBATCH --nodes=2
#SBATCH --exclusive
#SBATCH --mem=0
# A node that fails does not end the job.
#SBATCH --no-kill
# Five minutes before the time limit the run saves, and the job is requeued.
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

exec python -m trainer.slurm "$@"
