# KTO at laptop size. As it is, it trains on generated replies; add --data.path FILE for your own thumbs up and down.
# Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.KTO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    lora:
      r: 16
      alpha: 32
    warmup_steps: 5
data:
  class_path: litpolicy.datamodules.PairData
  init_args:
    batch_size: 8
    max_val_rows: 64
    max_test_rows: 256
    val_fraction: 0.1
    test_fraction: 0.1
trainer:
  max_steps: 40
  val_check_interval: 20
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 5
for_demo_data:  # until data.path is set
  model.max_new_tokens: 32
