"""Train transformers, record every run in plain files, and explain any run from its log."""

__version__ = "0.1.0"
__all__ = ["__version__"]
