name: sgd
lr: 1.0
