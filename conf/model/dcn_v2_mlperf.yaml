# The shape of MLPerf's DLRM-DCNv2.
name: dcn_v2
embedding_dim: 128
bottom_mlp: [512, 256]
top_mlp: [1024, 1024, 512, 256]
cross_layers: 3
cross_rank: 512
