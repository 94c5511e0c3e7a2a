# PPO for symbolic regression. As it is, plain GPT-2 learns on generated points of Nguyen-1; add --data.path for your
# own table. Its answers are held to the task's grammar. formula.yaml is far faster. Times and results are in
# docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.PPO
  init_args:
    model_name_or_path: openai-community/gpt2
    lr: 1.0e-5
    lr_decay: constant
    temperature: 0.7
    ppo_epochs: 2
    kl_coef: 0.05
data:
  class_path: litpolicy.datamodules.SymbolicData
  init_args:
    grammar: true
    search: true
    control: true
    mutations: 400
    repeat_cost: 0.2  # PPO would otherwise settle on its first good answer
    max_val_rows: 32
    max_test_rows: 64
trainer:
  max_steps: 24
  val_check_interval: 12
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 2
for_this_task:  # until another class of data is chosen
  model.max_new_tokens: 32
  data.batch_size: 64
  early_stopping.monitor: val/sampled_reward  # with a single prompt, val/reward would judge a single greedy answer
