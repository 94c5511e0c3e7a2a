# GRPO for text-to-SQL at laptop size. As it is, it trains on a generated shop; add --data.path and --data.database for
# your own, or --data TextData --data.path FILE --model.rewards FILE.py:NAME for any task.
# Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.GRPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    lora:
      r: 16
      alpha: 32
    lr_decay: constant
    num_generations: 8
    temperature: 0.8
data:
  class_path: litpolicy.datamodules.SQLData
  init_args:
    batch_size: 4
    max_val_rows: 32
    max_test_rows: 64
trainer:
  max_steps: 60
  val_check_interval: 20
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 5
for_demo_data:  # until data.path is set
  model.max_new_tokens: 64
