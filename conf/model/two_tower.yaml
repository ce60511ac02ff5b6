name: two_tower
embedding_dim: 128
layers: 1
history: 128
dropout: 0.3
temperature: 0.1
negatives: 16384
