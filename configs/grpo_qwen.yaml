# The full-size recipe: text-to-SQL with a 7B model on two GPUs, one prompt on each for every update.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.GRPO
  init_args:
    model_name_or_path: Qwen/Qwen2.5-Coder-7B-Instruct
    lora:
      r: 128
      alpha: 256
      target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
    lr: 2.0e-5
    num_generations: 8
    temperature: 0.5
    max_new_tokens: 256
data:
  class_path: litpolicy.datamodules.SQLData
  init_args:
    batch_size: 1
    max_val_rows: 128
    max_test_rows: 512
trainer:
  accelerator: gpu
  devices: 2
  strategy: ddp
  precision: bf16-mixed
  max_epochs: 10
  log_every_n_steps: 5
