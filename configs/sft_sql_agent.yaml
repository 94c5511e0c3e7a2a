# A short warm start for sql_agent.yaml, on episodes that list the tables, run the gold query and give its result.
# Add --data.path and --data.database for your own questions. Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.SFT
  init_args:
    model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
    chat_template: chatml_tools  # SmolLM2's own cannot show tools; null keeps a model's own
    lr: 1.0e-4
    lr_decay: constant
    warmup_steps: 2
    val_answers: 40
    test_answers: 32
data:
  class_path: litpolicy.datamodules.SQLAgentData
  init_args:
    batch_size: 8
    max_val_rows: 40
    max_test_rows: 32
trainer:
  max_steps: 8
  val_check_interval: 8
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 4
for_demo_data:  # until data.path is set
  model.max_new_tokens: 80
  model.evaluate_before: false
  data.test_fraction: 0.3
