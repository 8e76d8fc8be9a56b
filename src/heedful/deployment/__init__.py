"""A trained team without its world: in Python, and as ONNX."""
