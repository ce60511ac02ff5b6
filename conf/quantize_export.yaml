defaults:
  - quantize_export_schema
  - _self_

hydra:
  help:
    app_name: recsys-quantize-export
    header: |
      Quantize a finished run, by default the latest, into a folder that another process can serve.
      bits is 8, 4, 2, or auto to choose for each table. An export that loses more validation AUC than
      max_auc_drop is refused. With null there is no limit, but bits=auto keeps within 0.001.
