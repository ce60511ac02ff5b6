# Your own tower. docs/training.md says what it is given.
name: custom
_target_: null # an nn.Module subclass, as package.module.Class
embedding_dim: 16
args: {} # its further arguments: +model.args.width=64
