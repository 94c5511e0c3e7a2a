#!/bin/bash
# sbatch examples/sft_qwen_fsdp.sbatch --data.path chats.jsonl
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --mem=128G
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
srun python cli.py fit --config sft_qwen_fsdp.yaml "$@" --ckpt_path last
