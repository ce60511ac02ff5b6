"""Retrieval: its kernels, its step, its quality beside peers, and a large log."""
