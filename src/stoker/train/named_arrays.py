"""A tree of arrays as a flat table of dotted names, the form in which it is stored."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax

Tree = TypeVar("Tree")


def named(tree: Any, prefix: str = "") -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {prefix + jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def filled(like: Tree, arrays: Mapping[str, Any], prefix: str = "") -> Tree:
    """A tree of the same form as `like`, with each leaf taken from `arrays`."""
    tree: Tree = jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in named(like, prefix)])
    return tree
