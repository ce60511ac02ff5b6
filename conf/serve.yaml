defaults:
  - serve_schema
  - _self_

hydra:
  help:
    app_name: recsys-serve
    header: |
      Answer HTTP requests with a run or an exported artifact, and switch to each new model in its folder.
      If RECSYS_SERVE_TOKEN is set, requests must bring it as a bearer token. Without it, a host beyond
      loopback needs auth=none.
