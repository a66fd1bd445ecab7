#!/bin/bash
# sbatch --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 docs/train.sbatch train_flow.py --stage chairs --data datasets
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --time=4:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Two minutes before the limit Slurm sends USR1. The script saves and exits with 138, and we queue again.
# No --kill-on-bad-exit: it would turn a slower rank's 138 into 143. The ranks end by themselves when one fails.
srun python "$@"
status=$?
if [ $status -eq 138 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit $status
