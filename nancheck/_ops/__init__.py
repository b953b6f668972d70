"""Tensors in, records out: the kernels, their plain-torch stand-in, and the choice between them."""
