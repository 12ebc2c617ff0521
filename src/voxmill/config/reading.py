"""Reading a config's YAML files into plain data, with limits on their size and advice for syntax errors."""

import argparse
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from voxmill.credentials import masked_settings
from voxmill.errors import UserError

# The limits of one file: its bytes, its levels of nesting, and its values with all aliases written out.
LARGEST_FILE = 2**18
DEEPEST = 24
MOST_VALUES = 100_000
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
# The advice for a syntax error, by a piece of PyYAML's message.
_WAYS_OUT = {
    "\\t": "Indent with spaces.",
    "escape": "Write paths with / or in single quotes.",
    "<block": "Check the indentation of this line and those above it.",
    "mapping values": "Check the indentation, and quote text that holds a colon.",
    "expected ','": "Check that each bracket before here is closed.",
}


class UnquotedText(str):
    """Text that stood without quotes, and so may be meant as a number."""


class _TextLoader(yaml.SafeLoader):
    """A YAML loader that leaves scalars as text, for the schema to read.

    YAML's own rules would take `1e-4` for text, `010` for 8 and `no` for false.
    """

    yaml_implicit_resolvers = {
        first: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Compose a node, and note on it the size and height that it has with all its aliases written out."""
        mark = self.peek_event().start_mark
        self.depth += 1
        node: Any = super().compose_node(parent, index) if self.depth <= DEEPEST else None
        self.depth -= 1
        if node and not hasattr(node, "size") and node.end_mark:
            children = [] if isinstance(node, yaml.ScalarNode) else node.value
            if isinstance(node, yaml.MappingNode):
                children = [key_or_value for pair in children for key_or_value in pair]
            node.size = 1 + sum(child.size for child in children)
            node.height = 1 + max((child.height for child in children), default=0)
        # An alias within its own anchor has no size yet.
        if getattr(node, "height", math.inf) > DEEPEST or node.size > MOST_VALUES:
            cause = f"a config is limited to {DEEPEST} levels and {MOST_VALUES:,} values, aliases included. Simplify it"
            raise yaml.MarkedYAMLError(problem=cause, problem_mark=mark)
        return node

    def construct_scalar(self, node: Any) -> Any:
        """Return a scalar as text, marked if it had no quotes."""
        text = super().construct_scalar(node)
        return text if node.style else UnquotedText(text)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Compose a mapping, and refuse one that has a key twice."""
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    cause = f'"{key.value}" was given on line {lines[key.value]} already. Keep one of them'
                    raise yaml.MarkedYAMLError(problem=cause, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node


def read_config(files: Sequence[Path], overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the files merged in order, and then the overrides, as Snakemake merges them.

    Passwords and tokens in URLs are masked.
    """
    settings: dict[str, Any] = {}
    for layer in [*map(_read, files), _as_plain(overrides or {})]:
        settings = deep_merge(settings, layer)
    return masked_settings(settings)


def check_before_snakemake(arguments: Sequence[str]) -> None:
    """Exit with a message if Snakemake's command line names a config that Snakemake's own reader would fail on."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", type=Path, default=[])
    for file in filter(Path.is_file, parser.parse_known_args(arguments)[0].configfile):
        try:
            _read(file)
            file.read_text(encoding="utf-8")
        except UserError as error:
            sys.exit(str(error))
        except UnicodeDecodeError:
            sys.exit(f"{file}: Snakemake reads only UTF-8. Save it as that.")


def deep_merge(base: Mapping[str, Any], top: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with the values of `top` laid over it, section by section.

    >>> deep_merge({"a": {"b": 1, "c": 2}}, {"a": {"c": 3}})
    {'a': {'b': 1, 'c': 3}}
    """
    result = dict(base)
    for key, value in top.items():
        both_sections = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = deep_merge(base[key], value) if both_sections else value
    return result


def _as_plain(value: Any) -> Any:
    """Mark all text in an override as unquoted, since Snakemake gives all that is nested in `--config` as text."""
    if isinstance(value, Mapping):
        return {key: _as_plain(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_as_plain, value))
    return UnquotedText(value) if isinstance(value, str) else value


def _read(file: Path) -> dict[str, Any]:
    """Return the settings in one YAML file."""
    try:
        if file.stat().st_size > LARGEST_FILE:
            raise UserError(f"{file}: a config is limited to {LARGEST_FILE // 1024} KiB. Name the YAML file.")
        settings = yaml.load(file.read_bytes(), _TextLoader)
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}. Name the experiment's YAML file.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(
            f"{file}: byte {error.position} is not valid text. Name the YAML config, saved as UTF-8."
        ) from None
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark
        place = f"line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}"
        raise UserError(f"{file}: {place}: {error.problem}. {_way_out(file, str(error.problem))}".strip()) from None
    if not isinstance(settings, dict):
        raise UserError(f"{file}: this holds no settings. An experiment needs `name`, `datasets` and `task`.")
    return settings


def _way_out(file: Path, problem: str) -> str:
    """Return the advice for a syntax error in a file, or empty text if there is none."""
    if "\N{NO-BREAK SPACE}".encode() in file.read_bytes():
        return "The file holds no-break spaces, as from a web page: replace them with plain ones."
    return next((way_out for sign, way_out in _WAYS_OUT.items() if sign in problem), "")
