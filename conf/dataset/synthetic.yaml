# Generated rows with Criteo's columns. docs/data.md lists every setting.
name: synthetic
synthetic_rows: 100000
