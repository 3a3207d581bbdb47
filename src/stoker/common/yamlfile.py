"""Small YAML files, within limits. Scalars stay text: YAML would read 007 as 7, `no` as false and 5:00:00 as 18000."""

from pathlib import Path
from typing import Any

import yaml

from stoker.common.errors import UserError
from stoker.common.textfile import decode_whole

MAX_FILE_BYTES = 256 << 10
MAX_NESTING = 8
NULLS = ("null", "Null", "NULL", "~", "")


def compose(text: str, origin: str) -> yaml.Node | None:
    try:
        depth = 0
        for event in yaml.parse(text):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_NESTING:
                raise UserError(f"{origin} nests deeper than {MAX_NESTING} levels.")
        node: yaml.Node | None = yaml.compose(text)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.") from error
    except yaml.YAMLError as error:
        raise UserError(f"{origin} is not YAML text.") from error
    return node


def read_node(file: Path, if_too_large: str = "") -> yaml.Node | None:
    with file.open("rb") as stream:
        content = stream.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise UserError(f"{file} is over {MAX_FILE_BYTES >> 10} KiB, too large for a config.{if_too_large}")
    return compose(decode_whole(content).replace("\xa0", " "), str(file))


def scalar(node: yaml.ScalarNode) -> str | None:
    return None if node.style is None and node.value in NULLS else str(node.value)


def plain_yaml(file: Path) -> Any:
    """A mapping of values, lists of values, and mappings of values."""

    def plain(node: yaml.Node | None, depth: int) -> Any:
        if node is None or isinstance(node, yaml.ScalarNode):
            return node and scalar(node)
        if depth > 1:
            raise UserError(f"{file}, line {node.start_mark.line + 1}, should be a plain value.")
        if isinstance(node, yaml.SequenceNode):
            return [plain(item, 2) for item in node.value]
        keys = [str(plain(key, 2)) for key, _ in node.value]
        if len(set(keys)) < len(keys):
            raise UserError(f"{file} sets '{max(keys, key=keys.count)}' twice.")
        return {key: plain(value, depth + 1) for key, (_, value) in zip(keys, node.value, strict=True)}

    return plain(read_node(file), 0)
