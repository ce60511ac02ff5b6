defaults:
  - quantize_export_schema
  - _self_
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

run: null
output_dir: null
bits: 8
max_auc_drop: 0.001
search_range: false
prune_below: 0
max_rows: 500000
device: auto

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: outputs
    subdir: .
  help:
    app_name: recsys-quantize-export
    header: |
      Quantize a finished run, by default the latest, into a folder that another process can serve.
      bits is 8, 4, 2, or auto to choose for each table within max_auc_drop.
