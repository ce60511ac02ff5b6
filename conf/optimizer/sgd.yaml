name: sgd
lr: auto
