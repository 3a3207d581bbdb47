"""Latent actions: a few codes for what happens between two frames, learned from video alone."""
