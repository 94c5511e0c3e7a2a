# IQL on up/down markets or bars. As it is, it trains on a generated market with a small planted edge;
# add --data.path for your own table. Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.IQL
  init_args:
    hidden_dim: 32
    dropout: 0.0
    sparsity: [1.3, 1.8, 2.4]
    gamma: 0.0  # a trade does not change the markets that follow
    expectile: 0.9
    temperature: 10.0
    tau: 0.01
    policy_update_freq: 1
    lr: 3.0e-3
    weight_decay: 0.5
data:
  class_path: litpolicy.datamodules.MarketData
  init_args:
    all_actions: true
    show_costs: true
    evidence_level: 0.05
    stakes: [0.0005, 0.001, 0.002]
    # Penalties on drawdown outweigh a small edge. The small stakes limit the risk instead.
    risk_lambda: 0.0
    soft_dd_penalty: 0.0
    episode_stride_days: 30.0
    val_fraction: 0.2
    test_fraction: 0.2
    generated_rows: 120000
    planted_edge: 0.06
    batch_size: 512
trainer:
  max_steps: 2000
  check_val_every_n_epoch: 5
  log_every_n_steps: 50
early_stopping:
  monitor: val/q_loss  # far less noisy than the return, which is left to decide whether to trade at all
