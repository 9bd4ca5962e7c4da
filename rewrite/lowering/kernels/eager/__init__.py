"""The tile program as Python loops over torch's tensors."""
