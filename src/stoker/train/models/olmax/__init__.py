"""The reversible mixer: a language model with no attention, after Olmax."""
