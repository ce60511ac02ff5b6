# Generated rows with Criteo's columns. docs/data.md lists every setting.
name: synthetic
