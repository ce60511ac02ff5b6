defaults:
  - recommend_schema
  - _self_

hydra:
  help:
    app_name: recsys-recommend
    header: |
      Write the k best items for each user in the file users, or for all, from a retriever's run or artifact.
      With no output, they go to recommendations.parquet, numbered if that is taken.
