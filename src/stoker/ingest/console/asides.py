"""Lines that hold numbers or alarming words and are not about the run: settings, code, and text that a model wrote."""

import re

MAX_SAMPLE_LINES = 60

_NO_READINGS = re.compile(
    r"\.{4} | --[a-z]|Namespace\(|Arguments\(|Config\(|^[\s\x1f]*(?:\++ |# |wandb: |File \"|frame #|def |assert "
    r"|return )"
    r"|NCCL INFO|(?:Error|Exception|Warning): |\b(?:self|args|cfg|torch|config)\.\w"
)
_WARNING = re.compile(r"\b(?:WARNING|ERROR)\b")
_TEXT = r"(?:samples?|generat(?:ed|ing|ions?)|prompt|completion|predict(?:ed|ions?)|hypothesis|response|decoded)"
_OPENS_SAMPLE = re.compile(
    rf"(?i)(?:\b{_TEXT}\b[\w ()#/]{{0,40}}(?::|[-=*]{{3,}})|^\W*{_TEXT}(?: (?:text|output|\d+))*\W*)\s*$"
)
_LABELLED_SAMPLE = re.compile(
    rf"(?i)^[\s\x1f:|\]>*-]*(?:\w+ )?(?:{_TEXT}|input|output|target|reference|source|question|answer|user|assistant|"
    r"human|instruction|text)(?: text| output| ?#?\d+(?: of the \w+ set)?)?\s?[:>]\s*[^\s\d]"
)
_NEVER_A_SAMPLE = re.compile(r"Traceback \(most|slurmstepd|srun: |^Killed|Segmentation fault|terminate called")
RESUMING = re.compile(
    r"(?i)\bresum(?:e|ed|ing)\b(?! ?[:=.])|(?:load(?:ed|ing)|restor(?:ed"
    r"|ing))(?! best)[\w ]{0,30} checkpoint(?! shards)"
    r"|continuing training from"
)


def holds_no_readings(text: str) -> bool:
    return bool(_NO_READINGS.search(text))


def is_unlabelled_evaluation(text: str) -> bool:
    """The summary of PyTorch's ImageNet example, which many trainers have inherited."""
    return " * Acc@1 " in f" {text}" or " * Prec@1 " in f" {text}"


def is_warning(line: str) -> bool:
    return bool(_WARNING.search(line, 0, 160))


def opens_sample(text: str) -> bool:
    return bool(_OPENS_SAMPLE.search(text.rstrip()[-100:]))


def is_labelled_sample(text: str) -> bool:
    return bool(_LABELLED_SAMPLE.match(text))


def is_never_a_sample(text: str) -> bool:
    return bool(_NEVER_A_SAMPLE.search(text))
