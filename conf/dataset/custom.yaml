# Your own rows: give dataset.path and dataset.label. docs/data.md lists every setting.
name: custom
