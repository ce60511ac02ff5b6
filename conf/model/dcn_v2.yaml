name: dcn_v2
embedding_dim: 16
bottom_mlp: [64]
top_mlp: [256]
dropout: 0.3
cross_layers: 2
cross_rank: 64 # null: full matrices
