defaults:
  - train_schema
  - dataset: criteo_small
  - model: dlrm
  - optimizer: rowwise_adagrad
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
device: auto
output_dir: null
resume: null # a run to continue
init_from: null # a run whose model to train further, on other rows

tables:
  dtype: float32
  mode: sum
  padding_idx: null
  scale_grad_by_freq: false
  sharding: auto # under torchrun; or row, column, table, replicated
  per_table: {}

optimizer:
  weight_decay: 0.0001
  dense_lr: 0.0015
  dense_weight_decay: 0.0

trainer:
  epochs: 2
  patience: 2 # stop after this many epochs with no better validation; null: never
  warmup_steps: 0
  decay_fraction: 0.25 # the last share of each epoch, over which the learning rates fall to zero
  batch_size: 256
  accumulation_steps: 1
  max_grad_norm: null
  compile: null # null: on one GPU, if the run is long enough to repay it
  cuda_graph: null # likewise

checkpoint:
  every_steps: null # null: every 30 minutes; there is also one after each epoch
  keep: 3 # and the best epoch's

# The command makes the run's folder itself, once the settings and the data have been accepted.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs
    subdir: .
  help:
    app_name: recsys-train
    header: |
      Train a click model, validate it after each epoch, and test the best one.
