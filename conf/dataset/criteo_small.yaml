# Criteo's public 100,000-row sample, or any file in its format. docs/data.md lists every setting.
name: criteo_small
path: null # null: the cached sample, or else a download
test_path: null # null: test rows are held out of `path`
allow_synthetic: true # train on generated rows when the download fails
