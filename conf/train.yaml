# recsys/config/settings.py has the keys and their defaults, and `--help` lists them.
defaults:
  - train_schema
  - model: dlrm
  - optimizer: rowwise_adagrad
  - cluster: local
  - dataset: criteo_small # last, as it may also give settings of the other groups
  - _self_

hydra:
  help:
    app_name: recsys-train
    header: |
      Train a click model, validate it after each epoch, and test the best one.
