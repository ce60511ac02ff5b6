# Criteo's public 100,000-row sample, or any file in its format. See docs/data.md.
name: criteo_small
