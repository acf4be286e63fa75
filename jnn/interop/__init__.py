"""Other libraries: lax's convolution for Flax, weights from PyTorch, and models to ONNX."""
