# SFT of a small trading policy. As it is, it trains on generated trajectories; add --data.path for your own, or
# --data TextData --data.path FILE for any chat or text file. Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.SFT
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    lr: 1.0e-4
    lr_decay: linear
    warmup_steps: 5
data:
  class_path: litpolicy.datamodules.TraderData
  init_args:
    batch_size: 8
    max_val_rows: 32
    max_test_rows: 128
trainer:
  max_steps: 100
  val_check_interval: 25
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 10
early_stopping:
  patience: 2
