#!/bin/bash -l
# Trains the speech model.
#SBATCH -J speech -o logs/%x-%j.out
#SBATCH --nodes 2          # one for each half of the corpus
#SBATCH --tasks-per-node=2
#SBATCH -c4 --gres=gpu:2
#SBATCH --mem=24G
#SBATCH --time=1-12:00:00
##SBATCH --qos=debug
#SBATCH --part="normal"

module load cuda
srun python train.py --epochs 3
