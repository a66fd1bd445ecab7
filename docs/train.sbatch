#!/bin/bash
# sbatch --gpus-per-task=1 docs/train.sbatch train_flow.py --stage chairs --data datasets
#SBATCH --ntasks=2
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the limit Slurm sends USR1. The script saves and exits with 138, and we queue again.
srun python "$@"
status=$?
if [ $status -eq 138 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
