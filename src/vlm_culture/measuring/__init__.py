"""Inference and caching: the only package that runs a model, reads external data or writes the store."""
