"""Executes the notebooks with papermill, and builds the book from them."""
