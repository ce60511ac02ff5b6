defaults:
  - evaluate_schema
  - _self_

hydra:
  help:
    app_name: recsys-evaluate
    header: |
      Score a run or an exported artifact on the labelled rows of input. output is a .json file, or null.
      importance=true adds what shuffling each feature costs, as a table and as the .png file chart.
