# The shape that facebookresearch/dlrm gives for Criteo Kaggle.
name: dlrm
embedding_dim: 16
bottom_mlp: [512, 256, 64]
top_mlp: [512, 256]
