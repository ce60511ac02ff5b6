"""Hydra configs, installed as `recsys.conf`."""
