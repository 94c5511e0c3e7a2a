# Search a table for its formula: add --data.path table.csv, and --data.target unless that column is called y. A small
# transformer starts from nothing, GRPO trains it on its best samples, and mutations improve the best formulas. The run
# ends when only rounding or noise is left to fit, or after nine minutes. Results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.GRPO
  init_args:
    model_name_or_path: scratch
    lr: 2.0e-3
    lr_decay: constant
    num_generations: 250
    top_share: 0.1
    kl_coef: 0.02  # pulls towards the starting odds, which keeps the search wide
    max_new_tokens: 64
    eval_generations: 0
    evaluate_before: false  # the control says what no training finds
    rollout_log_mb: 0
data:
  class_path: litpolicy.datamodules.SymbolicData
  init_args:
    operators: [+, "-", "*", /, "**", sqrt, exp, log, sin, cos]
    constants: true
    grammar: true
    search: true
    control: true
    mutations: 400
    rows: 256
    batch_size: 1
    max_val_rows: 1
    max_test_rows: 1
trainer:
  accelerator: cpu  # the time goes into fitting constants
  max_epochs: -1
  max_time: "00:00:09:00"
  val_check_interval: 10
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 2
early_stopping:
  monitor: val/best_r2
