name: rowwise_adagrad
lr: 0.07
