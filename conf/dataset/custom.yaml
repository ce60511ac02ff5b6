# Your own rows: give dataset.path and dataset.label. See docs/data.md.
name: custom
