name: dlrm
embedding_dim: 16
bottom_mlp: [64]
top_mlp: [256]
dropout: 0.3
concat_vectors: true # the top MLP sees the vectors as well as their dot products
