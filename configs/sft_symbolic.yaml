# A warm start for ppo.yaml without its grammar: GPT-2 learns to write random valid expressions, and sees no target.
# Give it the same variables and operators as the PPO run.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.SFT
  init_args:
    model_name_or_path: openai-community/gpt2
    lr: 2.0e-4
    lr_decay: linear
    warmup_steps: 3
data:
  class_path: litpolicy.datamodules.SymbolicData
  init_args:
    batch_size: 32
trainer:
  max_steps: 48
  val_check_interval: 24
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 8
for_this_task:  # until another class of data is chosen
  model.max_new_tokens: 32
