format_version: 1
name: own
seed_everything: 42
trainer:
  accelerator: cpu
  strategy: auto
  devices: auto
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 4
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 2
  check_val_every_n_epoch: null
  num_sanity_val_steps: 0
  log_every_n_steps: 5
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: rloo.RLOO
  init_args:
    model_name_or_path: model
    num_generations: 8
    kl_coef: 0.1
    num_minibatches: 1
    rewards:
    - sums.closeness
    - parity.py:even_share
    reward_weights: null
    reward_timeout: 300.0
    reward_workers: 1
    on_reward_error: stop
    temperature: 0.8
    top_k: null
    top_p: 1.0
    eval_generations: 4
    pass_reward: null
    lora:
      r: 1
    lr: 0.01
    warmup_steps: 0
    lr_decay: constant
    optimizer: adamw
    weight_decay: 0.0
    max_grad_norm: 1.0
    max_tokens_per_pass: null
    gradient_checkpointing: false
    max_new_tokens: 4
    stop_token_ids: null
    stop_strings: null
    evaluate_before: true
    chat_template: null
    trust_remote_code: false
data:
  class_path: sums.Sums
  init_args:
    largest: 4
    path: null
    subset: null
    columns: null
    system_prompt: null
    max_length: null
    over_length: cut
    max_rows: null
    val_fraction: 0.05
    test_fraction: 0.05
    batch_size: 4
    seed: null
early_stopping:
  monitor: null
  patience: null
  mode: null
  min_delta: 0.0
checkpoints:
  every_minutes: 15.0
export:
  merge_lora: false
  repo_id: null
  private: true
