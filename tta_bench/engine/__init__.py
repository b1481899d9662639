"""Sessions and protocol loops: tensors in, tensors out."""
