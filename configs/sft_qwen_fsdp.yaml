# SFT of all weights of a 7B model, sharded over eight GPUs. Add --data.path for your chats.
# docs/running/large-models.md says what has been run of it, and examples/sft_qwen_fsdp.sbatch starts it under SLURM.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.SFT
  init_args:
    model_name_or_path: Qwen/Qwen2.5-7B-Instruct
    lr: 1.0e-5
    lr_decay: cosine
    warmup_steps: 20
    gradient_checkpointing: true
data:
  class_path: litpolicy.datamodules.TextData
  init_args:
    batch_size: 8
    max_val_rows: 512
    max_test_rows: 2048
trainer:
  accelerator: gpu
  devices: 8
  strategy: fsdp
  precision: bf16-mixed
  max_epochs: 2
  val_check_interval: 200
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 10
checkpoints:
  every_minutes: 60
