# The shape that facebookresearch/dlrm gives for Criteo 1TB.
name: dlrm
embedding_dim: 64
bottom_mlp: [512, 256]
top_mlp: [512, 512, 256]
