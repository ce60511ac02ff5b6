name: sasrec
embedding_dim: 128
layers: 2
heads: 4
history: 128
dropout: 0.3
temperature: 0.07
negatives: 16384
