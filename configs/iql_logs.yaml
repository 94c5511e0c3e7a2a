# IQL on logged episodes. As it is, it records random play in CartPole and learns from that; add --data.path for your
# own log, and --data.env_id if there is an environment to evaluate in. Times and results are in docs/results.md.
# For offers or treatments, where each row is a whole episode, add --data.one_step true.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.IQL
  init_args:
    hidden_dim: 128
    dropout: 0.0
    gamma: 0.99
    # Ten times the paper's rate. Q must fit rare states more finely than one action changes their value.
    lr: 3.0e-3
    tau: 0.05
data:
  class_path: litpolicy.datamodules.TransitionData
  init_args:
    batch_size: 256
trainer:
  max_steps: 9000
  check_val_every_n_epoch: null
  val_check_interval: 3000
  log_every_n_steps: 100
