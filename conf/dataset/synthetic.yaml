# Generated rows with Criteo's columns. See docs/data.md.
name: synthetic
