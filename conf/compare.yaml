defaults:
  - compare_schema
  - _self_

hydra:
  help:
    app_name: recsys-compare
    header: |
      Compare two runs or artifacts, new and old, on the labelled rows of input, which neither was trained on.
      Each score's difference gets a 95% interval. The exit status is 3 if new is worse, and 1 on an error.
