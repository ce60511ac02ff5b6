# Your own tower: give model._target_, and +model.args.KEY=VALUE. docs/training.md says what it is given.
name: custom
embedding_dim: 16
