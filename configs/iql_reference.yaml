# Plain IQL on five-minute up/down markets: wide networks, a discount and penalties on drawdown. As it is, it trains
# on a generated market with a very large edge. For an edge of a real size, use iql.yaml.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.IQL
  init_args:
    hidden_dim: 256
    num_layers: 2
    dropout: 0.1
    sparsity: null
    expectile: 0.7
    temperature: 3.0
    gamma: 0.99
    tau: 0.005
    policy_update_freq: 2
    lr: 3.0e-4
    weight_decay: 1.0e-4
data:
  class_path: litpolicy.datamodules.MarketData
  init_args:
    all_actions: false
    show_costs: false
    evidence_level: null
    stakes: [0.005, 0.01, 0.02]
    risk_lambda: 1.0
    soft_dd_penalty: 0.5
    episode_stride_days: 15.0
    val_fraction: 0.15
    batch_size: 512
trainer:
  max_epochs: 100
  check_val_every_n_epoch: 5
  log_every_n_steps: 50
early_stopping:
  patience: 4  # validations, so 20 epochs
