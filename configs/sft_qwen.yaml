# The full-size recipe: all weights of a 1.5B model, in fp32, on a CPU. Memory and time are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.SFT
  init_args:
    model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
    lr: 1.0e-4
    lr_decay: linear
    warmup_steps: 5
    optimizer: adafactor  # AdamW's two moments would add 12 GB; with 32 GB or more, use adamw
    max_tokens_per_pass: 512
data:
  class_path: litpolicy.datamodules.TraderData
  init_args:
    batch_size: 8
    max_val_rows: 32
    max_test_rows: 128
trainer:
  accelerator: cpu
  precision: 32-true
  max_steps: 100
  val_check_interval: 25
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 10
early_stopping:
  patience: 2
