format_version: 1
name: mix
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
  log_every_n_steps: 1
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
  class_path: litpolicy.lightning_modules.SFT
  init_args:
    model_name_or_path: model
    use_dropout: false
    router_loss_coef: 0.0
    val_answers: 8
    test_answers: 256
    revision: null
    lora:
      r: 1
    quantization: null
    lr: 0.01
    warmup_steps: 5
    lr_decay: linear
    optimizer: adamw
    weight_decay: 0.0
    max_grad_norm: 1.0
    max_tokens_per_pass: null
    gradient_checkpointing: false
    max_new_tokens: 4
    stop_token_ids: null
    stop_strings: null
    grammar: null
    evaluate_before: true
    chat_template: null
    chat_template_kwargs: null
    trust_remote_code: false
    allow_changed_data: false
data:
  class_path: litpolicy.datamodules.TextData
  init_args:
    path:
    - rows.jsonl
    - pairs.jsonl
    subset: null
    encoding: null
    columns: null
    ignore: null
    system_prompt: null
    max_length: null
    over_length: cut
    max_rows: 50
    val_fraction: 0.05
    test_fraction: 0.05
    max_val_rows: 32
    max_test_rows: 128
    score_all: null
    batch_size: 4
    seed: null
early_stopping:
  monitor: null
  patience: 2
  mode: null
  min_delta: 0.0
checkpoints:
  every_minutes: 15.0
export:
  merge_lora: false
  repo_id: null
  private: true
working_folder: /tmp/project
