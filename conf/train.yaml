# recsys/config/settings.py has the keys and their defaults, and `--help` lists them.
defaults:
  - train_schema
  - dataset: criteo_small
  - model: dlrm
  - optimizer: rowwise_adagrad
  - _self_

hydra:
  help:
    app_name: recsys-train
    header: |
      Train a click model, validate it after each epoch, and test the best one.
