"""Encoders and generators behind the interfaces in ``protocols``. Only this package imports torch."""
