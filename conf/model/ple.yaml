name: ple
embedding_dim: 16
bottom_mlp: [64]
expert_mlp: [64]
experts: 2 # shared, in each level
task_experts: 1 # for each label, in each level
levels: 2
top_mlp: [64] # one for each label
dropout: 0.3
