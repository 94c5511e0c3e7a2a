# grpo_qwen.yaml on one card of 24 GB: the same updates, on a 4-bit base. It needs bitsandbytes.
# docs/running/large-models.md says what has been run of it.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.GRPO
  init_args:
    model_name_or_path: Qwen/Qwen2.5-Coder-7B-Instruct
    lora:
      r: 128
      alpha: 256
      target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
    quantization: nf4
    gradient_checkpointing: true
    lr: 2.0e-5
    num_generations: 8
    temperature: 0.5
    max_new_tokens: 256
data:
  class_path: litpolicy.datamodules.SQLData
  init_args:
    batch_size: 2
    max_val_rows: 128
    max_test_rows: 512
trainer:
  accelerator: gpu
  devices: 1
  precision: bf16-mixed
  max_epochs: 10
  log_every_n_steps: 5
