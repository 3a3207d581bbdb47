"""Shampoo, SOAP and Muon as plain Optax transformations. They need JAX and Optax, and nothing else of the trainer."""

from stoker.train.optimizers.muon import MuonState, muon, scale_by_muon
from stoker.train.optimizers.roots import inverse_roots
from stoker.train.optimizers.shampoo import ShampooState, scale_by_shampoo, shampoo
from stoker.train.optimizers.soap import SoapState, scale_by_soap, soap

__all__ = [
    "MuonState",
    "ShampooState",
    "SoapState",
    "inverse_roots",
    "muon",
    "scale_by_muon",
    "scale_by_shampoo",
    "scale_by_soap",
    "shampoo",
    "soap",
]
