"""What the kernels of several features share: launching, tile sizes, sorting and fault reports."""
