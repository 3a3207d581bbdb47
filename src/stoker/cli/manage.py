"""Commands that change stored runs."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click

from stoker.cli.deleting import deleting_options, is_confirmed
from stoker.cli.ls import chosen_runs, filter_options, is_filtered
from stoker.cli.shared import settle_jobs, warn
from stoker.cli.tables import print_table
from stoker.common.errors import UserError
from stoker.common.safetext import printable, strict_json
from stoker.common.units import counted, data_size
from stoker.housekeeping.needs import Needs, name_of
from stoker.housekeeping.runs import delete_run, move_run, why_busy
from stoker.housekeeping.usage import size_of
from stoker.record.store import RunFolder, Store


@click.command()
@click.argument("run", metavar="RUN", required=False)
@click.argument("new_tags", metavar="[TAG]...", nargs=-1)
@click.option("--remove", is_flag=True, help="Take the tags off.")
@filter_options
def tag(run: str | None, remove: bool, new_tags: tuple[str, ...], **filters: Any) -> None:
    """Tag a run, and print its tags. With a filter, all arguments are tags for the runs that pass it."""
    filtered = is_filtered(filters)
    if filtered:
        folders = chosen_runs((), filters)
        new_tags = new_tags if run is None else (run, *new_tags)
    elif run is None:
        raise UserError("Name a run, or give a filter such as --project.")
    else:
        folders = [Store().find(run)]
    if not folders:
        print("No run passes these filters.")
    if new_tags:
        for folder in folders:
            folder.info_to_change()  # so that either all are changed, or none
    for folder in folders:
        if remove:
            info = folder.relabel(remove_tags=new_tags)
        elif new_tags:
            info = folder.relabel(add_tags=new_tags)
        else:
            info = folder.info()
        tags = ", ".join(info.tags)
        print(printable(f"{name_of(folder)}: {tags}" if filtered else tags))


@click.command()
@click.argument("run", metavar="RUN")
@click.argument("new", metavar="[[PROJECT/][ID]]", required=False)
@click.option("--project", help="The new project, where its name or the id holds a slash.")
@click.option("--name", help="The name that is shown for it.")
def mv(run: str, new: str | None, project: str | None, name: str | None) -> None:
    """Give a run another id, or move it to another project. Forks, adapters and artifacts follow."""
    store = Store()
    folder = store.find(run)
    info = folder.info_to_change()
    if not (new or project) and name is None:
        raise UserError("Say where to: a new ID, PROJECT/ID, or PROJECT/ to keep the id.")
    if project is None and new and "/" in new:
        project, _, new = new.partition("/")
    place = (project or info.project, new or info.id)
    if (new or project) and store.folder(*place) != folder:
        settle_jobs([folder])
        old = name_of(folder)
        folder, remarks = move_run(store, folder, *place, _needs(store))
        print(printable(f"Moved {old} to {name_of(folder)}"))
        for remark in remarks:
            warn(remark)
    elif name is None:
        raise UserError(f"{name_of(folder)} has that project and id already.")
    if name is not None:
        folder.set_labels({"name": name or None})
        print(printable(f"Named {name_of(folder)} '{name}'"))


def _needs(store: Store) -> Needs:
    needs = Needs(store)
    for text in needs.unread:
        warn(text)
    return needs


def _must_stay(folders: list[RunFolder], needs: Needs, force: bool) -> dict[RunFolder, str]:
    """With the reasons. A fork or an adapter that goes too needs nothing, but one that stays keeps its parent."""
    staying = {folder: reason for folder in folders if (reason := why_busy(folder, needs))}
    count = -1
    while not force and count != len(staying):
        count = len(staying)
        going = {folder.path.resolve() for folder in folders if folder not in staying}
        for folder in folders:
            others = [need for need in needs.on(folder) if need.by.path.resolve() not in going]
            if others and folder not in staying:
                staying[folder] = f"Run '{folder.info().id}' is needed: {others[0].reason}. --force deletes it anyway."
    return staying


@click.command()
@click.argument("runs", metavar="[RUN]...", nargs=-1)
@click.option("--force", is_flag=True, help="Also runs that a fork, an adapter or a world model needs.")
@filter_options
@deleting_options
def rm(runs: tuple[str, ...], force: bool, yes: bool, dry_run: bool, as_json: bool, **filters: Any) -> None:
    """Delete runs, with their checkpoints and files. Artifacts stay."""
    if not runs and not is_filtered(filters):
        raise UserError("Name a run, or give a filter such as --state failed.")
    store = Store()
    folders = chosen_runs(runs, filters)
    needs = _needs(store)
    staying = _must_stay(folders, needs, force)
    for reason in staying.values():
        if not is_filtered(filters):
            raise UserError(reason)
        warn(reason)
    going = [folder for folder in folders if folder not in staying]
    listed: list[dict[str, Any]] = [
        {"run": name_of(one), "state": needs.state(one), "path": str(one.path), "bytes": size_of(one.path)}
        for one in going
    ]
    total = sum(one["bytes"] for one in listed)
    summary = f"{counted(len(going), 'run')} ({data_size(total)})"
    with redirect_stdout(sys.stdout if dry_run and not as_json else sys.stderr):
        if going:
            rows = [[one["run"], one["state"], data_size(one["bytes"])] for one in listed]
            print_table(["run", "state", "size"], rows, left=2)
        if dry_run or not going:
            print(f"Would delete {summary}." if going else "There is no run to delete.")
    deletes = bool(going) and not dry_run and is_confirmed(f"Delete {summary} for good?", yes)
    if deletes:
        for reason in [] if yes else _must_stay(going, Needs(store), force).values():  # the answer may have taken long
            raise UserError(f"Nothing was deleted. {reason}")
        for folder in going:
            delete_run(folder)
            if not as_json:
                print(printable(f"Deleted {folder.path}"))
    if as_json:
        print(strict_json({"runs": listed, "bytes": total, "kept": list(staying.values()), "deleted": deletes}))
