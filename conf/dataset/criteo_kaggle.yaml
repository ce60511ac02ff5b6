# Criteo's Display Advertising Challenge: 45,840,617 rows over seven days. See docs/data.md.
name: criteo_kaggle
path: null # null: download dac.tar.gz, 4.6 GB
split: ordered # about the last day is held out, half for validation and half for testing
valid_fraction: 0.0714
test_fraction: 0.0714
min_count: 10
