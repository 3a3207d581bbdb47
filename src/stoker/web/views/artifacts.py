"""The artifacts of the stores that were opened: their versions, files and lineage."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.common.errors import UserError
from stoker.common.safetext import printable, strict
from stoker.record.artifacts import Version, all_versions, object_path
from stoker.web.confinement import require_plain_files
from stoker.web.opened import Opened

MAX_ENTRIES = 5000


def _versions(opened: Opened) -> Iterator[tuple[str, Version]]:
    for number, store in enumerate(opened.stores):
        for version in all_versions(store):
            project, _, name, label = version.path.parts[-4:]
            yield printable(f"{project}/{name}:{label}") + "+" * number, version


def _checked(version: Version, opened: Opened) -> Version:
    beside = [*version.path.glob("used-by-*"), *version.path.parent.glob("alias-*")]
    require_plain_files([version.path / "manifest.json", *beside], opened.roots)
    return version


def _found(opened: Opened, key: str) -> Version:
    if (version := dict(_versions(opened)).get(key)) is None:
        raise FileNotFoundError(2, "There is no such artifact", key)
    return _checked(version, opened)


def _described(key: str, version: Version, opened: Opened) -> dict[str, Any]:
    project, _, name, label = map(printable, version.path.parts[-4:])
    about: dict[str, Any] = {"key": key, "project": project, "name": name, "version": label, "error": None}
    try:
        manifest = _checked(version, opened).manifest()
        about |= {
            field: getattr(manifest, field)
            for field in ("project", "name", "type", "description", "created", "made_by")
        }
        sizes = [entry.size or 0 for entry in manifest.entries.values()]
        return about | {
            "aliases": version.aliases(),
            "used_by": version.used_by(),
            "files": len(sizes),
            "size": sum(sizes),
        }
    except (UserError, OSError, ValueError) as error:  # one version must not hide the others
        return about | {"error": printable(str(error)), "aliases": [], "used_by": [], "made_by": None}


def every_artifact(opened: Opened) -> dict[str, Any]:
    return {"versions": [_described(key, version, opened) for key, version in _versions(opened)]}


def artifact(opened: Opened, key: str) -> dict[str, Any]:
    manifest = (version := _found(opened, key)).manifest()
    entries = [
        {"path": name, "size": entry.size, "sha256": entry.sha256, "reference": entry.reference}
        for name, entry in list(manifest.entries.items())[:MAX_ENTRIES]
    ]
    return _described(key, version, opened) | {"metadata": strict(manifest.metadata), "entries": entries}


def artifact_file(opened: Opened, key: str, name: str) -> Path:
    if (entry := (version := _found(opened, key)).manifest().entries.get(name)) is None:
        raise FileNotFoundError(2, "The artifact has no such file", name)
    if entry.reference:
        raise UserError(f"{name} is a reference: its content is not in the store, but at {entry.reference}.")
    return object_path(version.store, entry.sha256 or "")
