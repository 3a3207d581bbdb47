"""The sbatch script of a job or an array. Whatever the user named is quoted, so that it stays text."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from stoker.launch.slurm.profile import Profile

USUAL_WARNING_S = 120
TASK_VARIABLE = "SLURM_ARRAY_TASK_ID"
_PLAIN = re.compile(r"(?:--[\w-]+=)?[\w@%+:./-]+", re.ASCII)
_KEYWORDS = ("if", "then", "else", "elif", "fi", "case", "esac", "for", "while", "until", "do", "done", "in")
_ESCAPES = {"\n": r"\n", "\t": r"\t", "'": r"\'", "\\": r"\\"}
_LOOKS_LIKE_A_MISTAKE = "\u2018\u2019\u201c\u201d\u2033\u2036\u2013\u2014"  # to ShellCheck

Option = tuple[str, str | None]


class Task(NamedTuple):
    folder: Path  # of its job
    command: Sequence[str]
    import_path: Sequence[Path]


def quoted(text: str) -> str:
    """One word of Bash, which ShellCheck does not take for a slip either."""
    if _PLAIN.fullmatch(text) and text not in _KEYWORDS:
        return text
    if text.isprintable() and not re.search(rf"['$`\\~\[{_LOOKS_LIKE_A_MISTAKE}]", text):
        return f"'{text}'"

    def escaped(char: str) -> str:
        shown = char.isprintable() and char not in f"~[{_LOOKS_LIKE_A_MISTAKE}"
        return _ESCAPES.get(char) or (char if shown else "".join(f"\\x{byte:02x}" for byte in os.fsencode(char)))

    return f"$'{''.join(map(escaped, text))}'"


def _directive(option: str, value: str | None) -> str:
    """sbatch reads quotes and backslashes as a shell does, but expands nothing."""
    if value is None:
        return f"#SBATCH {option}"
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return (
        f"#SBATCH {option}={value}"
        if re.fullmatch(r"[\w@%+=:,./~-]+", value, re.ASCII)
        else f'#SBATCH {option}="{escaped}"'
    )


def sbatch_options(name: str, log: str, profile: Profile, array: str | None, requeue: bool | None) -> Iterator[Option]:
    """`log` is a pattern in Slurm's notation."""
    options = {
        "job-name": "".join(
            char if char.isprintable() else " " for char in name[:200]
        ),  # a directive ends with its line
        "account": profile.account,
        "partition": profile.partition,
        "qos": profile.qos,
        "constraint": profile.constraint,
        "nodes": profile.nodes or 1,
        "ntasks-per-node": profile.tasks_per_node or 1,
        "gres": profile.devices and f"gpu:{profile.gpus}",
        "cpus-per-task": profile.cpus,
        "mem": profile.memory,
        "time": profile.time,
        "array": array,
        "output": log,
        "open-mode": "append",
    }
    yield from ((f"--{option}", str(value)) for option, value in options.items() if value)
    if requeue:
        warning = profile.warning_s or min(USUAL_WARNING_S, (profile.seconds or 10**6) // 4 or 1)
        yield from (("--requeue", None), ("--signal", f"B:USR1@{warning}"))
    elif requeue is False:
        yield "--no-requeue", None
    for option, has_value, value in (extra.partition("=") for extra in profile.sbatch):
        yield option, value if has_value else None


def _variables(task: Task) -> list[str]:
    def word(text: str) -> str:
        head, found, rest = text.partition(str(task.folder))
        return f'{quoted(head) if head else ""}"$job"{quoted(rest) if rest else ""}' if found else quoted(text)

    return [
        f"job={quoted(str(task.folder))}",
        f"code={':'.join(word(str(folder)) for folder in task.import_path)}",
        f"command=({' '.join(map(word, task.command))})",
    ]


def job_script(
    options: Sequence[Option], tasks: Sequence[Task], profile: Profile, environment: Mapping[str, str]
) -> str:
    lines = ["#!/bin/bash", *(_directive(*option) for option in options), "", "set -eo pipefail"]
    lines += [f"module load {quoted(module)}" for module in profile.modules]
    lines += [f"cd {quoted(str(Path.cwd()))}", *profile.setup]
    lines += [f"export {key}={quoted(value)}" for key, value in {**profile.environment, **environment}.items()]
    if "--array" in dict(options):
        lines += ["", f'case "${TASK_VARIABLE}" in']
        for index, task in enumerate(tasks):
            lines += [f"{index})", *(f"    {line}" for line in _variables(task)), "    ;;"]
        lines.append("esac")
    else:
        lines += ["", *_variables(tasks[0])]
    return "\n".join(
        [
            *lines,
            "",
            "# The code as it was at submission.",
            'export PYTHONPATH="$code${PYTHONPATH:+:$PYTHONPATH}" STOKER_CODE="$job"/code',
            "# This starts the command with srun, records how it ends, and requeues the job if that would help.",
            f'exec {quoted(sys.executable)} -P -m stoker.launch.slurm.keeper "$job" "${{command[@]}}"',
            "",
        ]
    )
