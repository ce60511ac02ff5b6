"""Layers made from the float collections for other uses: quantized inference, and TorchRec models."""
