"""The trainer. No other package imports JAX."""
