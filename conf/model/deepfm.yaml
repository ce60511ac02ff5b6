name: deepfm
embedding_dim: 16
bottom_mlp: [64]
top_mlp: [256]
dropout: 0.3
