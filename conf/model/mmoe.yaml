name: mmoe
embedding_dim: 16
bottom_mlp: [64]
expert_mlp: [128]
experts: 4
top_mlp: [64] # one for each label
dropout: 0.3
