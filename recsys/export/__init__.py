"""From a trained model to a quantized artifact."""
