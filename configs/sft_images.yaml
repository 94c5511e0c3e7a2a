# SFT of a small image-text model. As it is, it learns to count coloured shapes in pictures that it draws; add
# --data TextData --data.path FILE for your own. Times and results are in docs/results.md.
seed_everything: 42
model:
  class_path: litpolicy.lightning_modules.SFT
  init_args:
    model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
    lora:
      r: 16
    lr: 5.0e-4
    lr_decay: linear
    warmup_steps: 5
data:
  class_path: litpolicy.datamodules.ShapeData
  init_args:
    max_image_size: 256  # 16 tokens for a picture; 512 has four times as many, and takes four times as long
    batch_size: 8
    max_val_rows: 48
    max_test_rows: 128
trainer:
  max_steps: 120
  val_check_interval: 30
  check_val_every_n_epoch: null  # count the interval across epochs
  log_every_n_steps: 10
for_demo_data:  # until data.path is set, or another class of data is chosen
  model.max_new_tokens: 12
  model.val_answers: 48
  data.test_fraction: 0.1
