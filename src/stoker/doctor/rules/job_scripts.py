"""Bugs in job scripts: those that ShellCheck finds, and those that are particular to sbatch."""

import difflib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from stoker.common.units import counted
from stoker.doctor.case import Case
from stoker.doctor.finding import Finding
from stoker.record.scripts import DIRECTIVE, Script, scripts_in

SHELLCHECK_S = 30
# Warnings about style, or about what ShellCheck cannot see. A missing shebang and DOS line ends have rules here.
_NOT_BUGS = "1017,1083,1090,1128,2027,2034,2045,2046,2048,2068,2124,2145,2148,2155,2164,2206,2207"
_UNPARSED = (1009, 1072, 1073)
_LOOSE_EQUALS = re.compile(r"\s(--[\w-]+)(?:\s+=|=\s+[^\s#])")
_EXPANDS = re.compile(r"""(?:^|\s)(--?[\w-]+)[= ]+(?:~|[^\s"'#]*\$[\w({]|"[^"]*\$[\w({][^"]*/)""")


class Bug(NamedTuple):
    script: str
    line: int
    summary: str
    advice: str


class _Comment(msgspec.Struct):
    file: str
    line: int
    code: int
    message: str


class _Answer(msgspec.Struct):
    comments: list[_Comment]


def _of_directive(line: str, after_commands: bool) -> tuple[str, str] | None:
    if after_commands:
        return "sbatch ignores a directive that comes after the first command.", "Move it up, under the shebang."
    if line[0] != "#":
        return "sbatch ignores a directive that is indented.", "Begin it in the first column."
    options = re.split(r"\s#", line[len("#SBATCH") :])[0]
    if re.search(r"\s-?[\u2013\u2014]", options):
        return "An option begins with a typographic dash.", "Type two hyphens."
    if loose := _LOOSE_EQUALS.search(options):
        return f"There is a space beside the = of {loose[1]}.", "Write --option=value without spaces."
    if expands := _EXPANDS.search(options):
        advice = "Write the value out, use a pattern such as %j, or give the option on sbatch's command line."
        return f"sbatch expands neither variables nor ~, so {expands[1]} gets them as they stand.", advice
    return None


def _of_sbatch(name: str, script: Script) -> Iterator[Bug]:
    lines, after_commands = script.text.split("\n"), False
    if not script.echoed and not script.text.startswith("#!"):
        late = next((number for number, line in enumerate(lines, 1) if line.startswith("#!/")), None)
        what = "The shebang is not on the first line" if late else "There is no shebang"
        yield Bug(name, late or 1, f"{what}, so sbatch refuses the script.", "Begin it with #!/bin/bash.")
    if "\r\n" in script.text or len(lines) == 1 < len(script.text.splitlines()):
        yield Bug(name, 1, "The script has DOS line ends, so sbatch refuses it.", "Convert it with dos2unix.")
    until = None  # the end of a here-document, which may hold another job's script
    for number, line in enumerate(lines, 1):
        if until:
            until = None if line.strip() == until else until
        elif document := re.match(r"[^#]*[^<]<<-?\s*['\"\\]?(\w+)", line):
            until = document[1]
        elif DIRECTIVE.match(line):
            if problem := _of_directive(line.rstrip(), after_commands):
                yield Bug(name, number, *problem)
        elif (typo := re.match(r"#(\w{5,7})(?: +|(?=--))-", line)) and difflib.get_close_matches(
            typo[1].upper(), ["SBATCH"], 1, 0.8
        ):
            yield Bug(name, number, f"#{typo[1]} is only a comment to sbatch.", "Write #SBATCH.")
        after_commands |= line.strip()[:1] not in ("", "#")


def shellcheck() -> str | None:
    beside_python = str(Path(sys.executable).parent)
    return shutil.which("shellcheck", path=os.pathsep.join([os.environ.get("PATH", ""), beside_python]))


def _comments(program: str, texts: Sequence[str]) -> list[_Comment]:
    """It only reads the scripts, and follows none of the files that they source."""
    with tempfile.TemporaryDirectory() as folder:
        for number, text in enumerate(texts):
            Path(folder, str(number)).write_text(text.replace("\r\n", "\n"), "utf-8", "replace")
        command = [program, "--norc", "-f", "json1", "-S", "warning", "-e", _NOT_BUGS, *map(str, range(len(texts)))]
        environment = {key: value for key, value in os.environ.items() if key != "SHELLCHECK_OPTS"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=SHELLCHECK_S)
    return msgspec.json.decode(done.stdout, type=_Answer).comments


def _of_shellcheck(program: str, scripts: dict[str, Script]) -> Iterator[Bug]:
    shell = {name: one for name, one in scripts.items() if not re.match(r"#!.*\b(?:python|perl|t?csh|zsh)", one.text)}
    names, texts = list(shell), [script.text for script in shell.values()]
    comments = _comments(program, texts) if shell else []
    # An echo that does not parse has probably run on into the log, so it is read again up to that point.
    cuts = {
        int(one.file): one.line
        for one in reversed(comments)
        if one.code in _UNPARSED and shell[names[int(one.file)]].echoed
    }
    if cuts:
        comments = _comments(
            program, ["\n".join(t.split("\n")[: cuts[at] - 1]) if at in cuts else t for at, t in enumerate(texts)]
        )
    for one in comments:
        if one.code not in _UNPARSED or int(one.file) not in cuts:
            advice = f"ShellCheck's wiki explains SC{one.code}."
            yield Bug(names[int(one.file)], one.line, f"{one.message.rstrip('.')} (SC{one.code}).", advice)


def script_bugs(case: Case) -> Iterator[Finding]:
    """Copies of a script share their bugs, so each bug is one finding."""
    if not (scripts := scripts_in(case.history.facts)):
        return
    bugs = [bug for name, script in scripts.items() for bug in _of_sbatch(name, script)]
    try:
        if not (program := shellcheck()):
            raise FileNotFoundError("it is not installed. Your package manager has it, as `shellcheck`")
        bugs += _of_shellcheck(program, scripts)
    except (OSError, subprocess.TimeoutExpired, msgspec.DecodeError) as error:
        reason = "it took too long" if isinstance(error, subprocess.TimeoutExpired) else error
        case.history.skipped.append(f"ShellCheck's checks of the job script, since {reason}")
    alike: dict[tuple[str, str], list[Bug]] = defaultdict(list)
    for bug in bugs:
        alike[bug.summary, bug.advice].append(bug)
    for (summary, advice), own in alike.items():
        names = list(dict.fromkeys(bug.script for bug in own))
        where = f"{names[0]}, line {own[0].line}" if not scripts[names[0]].echoed else names[0]
        others = f", and {counted(len(names) - 1, 'other script')}" if len(names) > 1 else ""
        places = list(dict.fromkeys(scripts[bug.script].place_of(bug.line) for bug in own))[:3]
        yield Finding("script-bug", "warning", f"{summary} In {where}{others}.", advice, places, count=len(own))
