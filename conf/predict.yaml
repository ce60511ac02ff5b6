defaults:
  - predict_schema
  - cluster: local
  - _self_

hydra:
  help:
    app_name: recsys-predict
    header: |
      Write a click probability for each row of input, from a run or an exported artifact.
      With no output, they go to predictions.csv, or to predictions_2.csv and so on if that is taken.
