# GRPO for an agent that must query a database to answer a question. As it is, it trains on a generated shop; add
# --data.path and --data.database for your own. A small model needs the warm start of sft_sql_agent.yaml: name that
# run's export with --model.model_name_or_path. Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.GRPO
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    chat_template: chatml_tools  # SmolLM2's own cannot show tools; null keeps a model's own
    lora:
      r: 16
      alpha: 32
    lr_decay: constant
    num_generations: 8
    temperature: 0.8
    eval_generations: 0
data:
  class_path: litpolicy.datamodules.SQLAgentData
  init_args:
    batch_size: 4
    max_val_rows: 40
    max_test_rows: 128
trainer:
  max_steps: 45
  val_check_interval: 15
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 5
for_this_task:  # until another class of data is chosen
  model.max_turns: 4
  model.pass_reward: 1.0  # each of the two rewards is worth half
for_demo_data:  # until data.path is set
  model.max_new_tokens: 80
  data.test_fraction: 0.3
