"""One run across the nodes of a Slurm job. `recipes/slurm.sh` starts it."""
