#!/bin/bash
# Four GPUs train and four sample. VLLM names the program, if it is in an environment of its own:
# VLLM=~/vllm/bin/vllm sbatch examples/grpo_vllm.sbatch --data TextData --data.path prompts.jsonl --model.rewards mine.py:reward
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --ntasks-per-node=4
#SBATCH --gres=gpu:8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
model=${MODEL:-Qwen/Qwen2.5-Coder-7B-Instruct}
trap 'kill $(jobs -p) 2> /dev/null || true' EXIT

urls=()
for gpu in 4 5 6 7; do
    CUDA_VISIBLE_DEVICES=$gpu VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 \
        "${VLLM:-vllm}" serve "$model" --host 127.0.0.1 --port "800$gpu" --logprobs-mode processed_logprobs \
        --generation-config vllm --enable-lora --max-lora-rank 128 >> "vllm-$SLURM_JOB_ID-$gpu.log" 2>&1 &
    urls+=("http://127.0.0.1:800$gpu")
done
for url in "${urls[@]}"; do  # a first start downloads and compiles, which takes longer than model.vllm_timeout
    curl --silent --fail --noproxy 127.0.0.1 --retry 240 --retry-delay 5 --retry-connrefused "$url/health"
done

srun python cli.py fit --config grpo_qwen.yaml --model.model_name_or_path "$model" --trainer.devices 4 \
    --model.vllm_url "[$(IFS=,; echo "${urls[*]}")]" --model.max_staleness 1 "$@" --ckpt_path last
