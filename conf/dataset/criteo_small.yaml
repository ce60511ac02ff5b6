# Criteo's public 100,000-row sample, or any file in its format. docs/data.md lists every setting.
name: criteo_small
