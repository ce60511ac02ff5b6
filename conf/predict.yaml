defaults:
  - predict_schema
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

run: null
input: null
output: predictions.csv
device: auto

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs
    subdir: .
  help:
    app_name: recsys-predict
    header: |
      Write a click probability for each row of input, from a run or an exported artifact.
