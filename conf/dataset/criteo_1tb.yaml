# Criteo's 1TB Click Logs: over four billion rows in 24 days. See docs/data.md.
name: criteo_1tb
path: null # null: download every day, hundreds of gigabytes
split: ordered # about the last day is held out, half for validation and half for testing
valid_fraction: 0.02
test_fraction: 0.02
min_count: 10
hashed: [C1, C10, C20, C21, C22] # too many ids to count in memory
hash_rows: 40000000
