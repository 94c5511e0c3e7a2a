# IQL on up/down markets or bars. As it is, it trains on a generated market with a small planted edge;
# add --data.path for your own table. Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.IQL
data:
  class_path: litpolicy.datamodules.MarketData
  init_args:
    generated_rows: 120000
    planted_edge: 0.06
trainer:
  max_steps: 2000
  check_val_every_n_epoch: 5
  log_every_n_steps: 50
