defaults:
  - quantize_export_schema
  - _self_

hydra:
  help:
    app_name: recsys-quantize-export
    header: |
      Quantize a finished run, by default the latest, into a folder that another process can serve.
      bits is 8, 4, 2, or auto to choose for each table within max_auc_drop.
