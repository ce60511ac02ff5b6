name: adagrad
lr: 0.05
