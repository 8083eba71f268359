"""Loads each source of images as one table of content hashes and labels."""
