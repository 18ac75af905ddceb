"""Replacements for the parts of torchvision and TensorBoard that `run` provides."""
