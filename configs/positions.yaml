# IQL that holds a short, flat or long position in one asset or in a panel. As it is, it trains on generated bars with
# a slow signal; add --data.path and --data.cost_bps for your own. Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.IQL
data:
  class_path: litpolicy.datamodules.PositionData
trainer:
  max_steps: 2500
  check_val_every_n_epoch: null
  # Once, at the end. A backtest is too noisy to choose among weights, and each look would weaken its evidence.
  val_check_interval: 2500
  log_every_n_steps: 50
for_demo_data:  # until data.path is set
  data.cost_bps: 3.0
