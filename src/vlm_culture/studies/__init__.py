"""The studies. Each is a package with its settings, inputs, tables, claims and simulation scenarios."""
