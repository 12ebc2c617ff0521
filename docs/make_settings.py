"""Print the manual's list of all settings, from the config's JSON Schema."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from voxmill.modalities import MODALITIES, config_schema
from voxmill.tasks import kinds, task_class

Schema = dict[str, Any]
HEADER = """\
# Settings

This page lists every key of a config, and `make docs` writes it from the code. Most keys have defaults that you can
leave alone. [Configuration](configuration.md) says how a config is read.

`*` stands for a name of your choice, and *pairs* for `key: value`. `task.kind` is one of those under [task](#task).
A decoder's setting is one value, or candidates for validation data to choose from.
"""
TYPES = {
    "integer": "a whole number",
    "number": "a number",
    "string": "text",
    "boolean": "`true`; `false`",
    "array": "a list",
    "object": "pairs",
}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


class Setting(NamedTuple):
    """A row of the manual's tables."""

    name: str
    takes: str
    default: str
    meaning: str


def reference() -> str:
    """Return the page: a heading for each section of the config, with a table for each group of tasks."""
    sections = json.loads(config_schema())["$defs"]
    places = dict[str, dict[Setting, dict[str, list[str]]]]()
    for kind in sorted(kinds(), key=lambda kind: list(MODALITIES).index(task_class(kind).data)):
        task = task_class(kind)
        experiment = sections[MODALITIES[task.data].experiment.__name__]
        experiment["properties"]["task"] = {"$ref": task.__name__}
        for path, setting in _settings(experiment, sections):
            chapter = places.setdefault(path[0] if path else "", {})
            keys = chapter.setdefault(setting, {}).setdefault(kind, [])
            keys.append(".".join([*path[1:], setting.name]).removeprefix("*."))
    lines = [HEADER]
    for heading, chapter in places.items():
        lines += _chapter(heading, chapter)
    return "\n".join(lines)


def _chapter(heading: str, settings: dict[Setting, dict[str, list[str]]]) -> Iterator[str]:
    """Yield the lines for one section of the config. `settings` has each setting's keys, by kind of task."""
    tables: dict[str, list[str]] = {}
    for setting, by_kind in settings.items():
        keys = ", ".join(dict.fromkeys(f"`{key}`" for keys in by_kind.values() for key in keys))
        tables.setdefault(_audience(list(by_kind)), []).append(f"| {keys} | {' | '.join(setting[1:])} |")
    yield from [f"## {heading or 'Top level'}", ""]
    for audience, rows in sorted(tables.items(), key=lambda table: bool(table[0])):
        if audience:
            yield from [f"For {audience}:", ""]
        yield from ["| key | takes | default | meaning |", "| --- | --- | --- | --- |", *rows, ""]


def _audience(task_kinds: list[str]) -> str:
    """Return whom a table is for: nothing for all tasks, a kind of data for all of its tasks, or else the tasks."""
    if set(task_kinds) == set(kinds()):
        return ""
    for data in MODALITIES:
        if set(task_kinds) == {kind for kind in kinds() if task_class(kind).data == data}:
            return data
    return ", ".join(f"`{kind}`" for kind in task_kinds)


def _settings(section: Schema, sections: Schema, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple, Setting]]:
    """Yield each setting in a section and its subsections, with the path of the section that holds it."""
    for name, schema in section["properties"].items():
        inner = list(_inner(schema, sections, (*path, name)))
        if (not inner or ("description" in schema and path)) and (*path, name) != ("task", "kind"):
            yield path, _setting(name, schema, name in section.get("required", ()), sections)
        for deeper, subsection in inner:
            yield from _settings(subsection, sections, deeper)


def _setting(name: str, schema: Schema, required: bool, sections: Schema) -> Setting:
    forms = list(dict.fromkeys(_forms(schema, sections)))
    given = schema.get("default")
    if given not in (None, []) and not isinstance(given, dict):
        default = f"`{given if isinstance(given, str) else json.dumps(given)}`"
    elif required:
        default = "required"
    else:
        default = "`auto`" if "`auto`" in forms else ""
    return Setting(name, "; ".join(forms), default, schema["description"])


def _alternatives(schema: Schema) -> Iterator[Schema]:
    """Yield each schema that a value may match, with nested unions flattened."""
    for alternative in schema.get("anyOf") or schema.get("oneOf") or ():
        yield from _alternatives(alternative)
    if not schema.keys() & {"anyOf", "oneOf"}:
        yield schema


def _inner(schema: Schema, sections: Schema, path: tuple[str, ...]) -> Iterator[tuple[tuple, Schema]]:
    """Yield the sections that a setting holds, with their paths."""
    for alternative in _alternatives(schema):
        if "$ref" in alternative:
            yield path, sections[alternative["$ref"].rpartition("/")[2]]
        elif isinstance(entries := alternative.get("additionalProperties"), dict):
            yield from _inner(entries, sections, (*path, "*"))


def _forms(schema: Schema, sections: Schema) -> Iterator[str]:
    """Yield each form that a setting takes, in words."""
    for alternative in _alternatives(schema):
        if "$ref" in alternative:
            section = sections[alternative["$ref"].rpartition("/")[2]]
            if "string" in section["type"]:
                yield f"its `{next(iter(section['properties']))}`"
            yield "pairs"
        elif alternative.keys() & {"const", "enum"}:
            yield from (f"`{value}`" for value in alternative.get("enum", [alternative.get("const")]))
        else:
            types = alternative.get("type", [])
            for kind in [types] if isinstance(types, str) else types:
                if kind != "null":
                    yield _of_type(kind, alternative)


def _of_type(kind: str, schema: Schema) -> str:
    if most := schema.get("maxItems") or schema.get("maxProperties"):
        return f"a list of up to {most}" if kind == "array" else f"up to {most} pairs"
    bounds = [f"{sign} {schema[name]:,}" for name, sign in BOUNDS.items() if abs(schema.get(name, 2**63)) < 2**63]
    return f"{TYPES[kind]} {' and '.join(bounds)}".strip()


if __name__ == "__main__":
    print(reference(), end="")
