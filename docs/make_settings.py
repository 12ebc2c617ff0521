"""The manual's list of all settings, from the JSON Schema."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from voxmill.modalities import MODALITIES, config_schema
from voxmill.tasks import kinds, task_class

Schema = dict[str, Any]
HEADER = """\
# Settings

`make docs` writes this page from the config's schema. [Configuration](configuration.md) says how a config is read.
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
    name: str
    takes: str
    default: str
    meaning: str


def reference() -> str:
    """A heading for each section of the config, and under it a table for each set of tasks that share settings."""
    sections = json.loads(config_schema())["$defs"]
    places = dict[str, dict[Setting, dict[str, list[str]]]]()
    for kind in sorted(kinds(), key=lambda kind: task_class(kind).data == "events"):
        task = task_class(kind)
        experiment = sections[MODALITIES[task.data].experiment.__name__]
        experiment["properties"]["task"] = {"$ref": task.__name__}
        for path, setting in _settings(experiment, sections):
            keys = places.setdefault(path[0] if path else "", {}).setdefault(setting, {}).setdefault(kind, [])
            keys.append(".".join([*path[1:], setting.name]).removeprefix("*."))
    return "\n".join([HEADER, *(line for heading, own in places.items() for line in _chapter(heading, own))])


def _chapter(heading: str, settings: dict[Setting, dict[str, list[str]]]) -> Iterator[str]:
    tables: dict[str, list[str]] = {}
    for setting, by_kind in settings.items():
        keys = ", ".join(dict.fromkeys(f"`{key}`" for keys in by_kind.values() for key in keys))
        tables.setdefault(_audience(list(by_kind)), []).append(f"| {keys} | {' | '.join(setting[1:])} |")
    yield from [f"## {heading or 'Top level'}", ""]
    for audience, rows in sorted(tables.items(), key=lambda table: bool(table[0])):
        yield from [f"For {audience}:", ""] * bool(audience)
        yield from ["| key | takes | default | meaning |", "| --- | --- | --- | --- |", *rows, ""]


def _audience(own: list[str]) -> str:
    if set(own) == {kind for kind in kinds() if task_class(kind).data == "images"}:
        return "images"
    return "" if set(own) == set(kinds()) else ", ".join(f"`{kind}`" for kind in own)


def _settings(section: Schema, sections: Schema, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple, Setting]]:
    for name, schema in section["properties"].items():
        inner = list(_inner(schema, sections, (*path, name)))
        if (not inner or ("description" in schema and path)) and (*path, name) != ("task", "kind"):
            yield path, _setting(name, schema, name in section.get("required", ()), sections)
        for deeper, own in inner:
            yield from _settings(own, sections, deeper)


def _setting(name: str, schema: Schema, required: bool, sections: Schema) -> Setting:
    forms = list(dict.fromkeys(_forms(schema, sections)))
    given = schema.get("default")
    default = "required" if required else "`auto`" * ("`auto`" in forms)
    if given not in (None, []) and not isinstance(given, dict):
        default = f"`{given if isinstance(given, str) else json.dumps(given)}`"
    return Setting(name, "; ".join(forms), default, schema["description"])


def _alternatives(schema: Schema) -> Iterator[Schema]:
    for one in schema.get("anyOf") or schema.get("oneOf") or ():
        yield from _alternatives(one)
    if not schema.keys() & {"anyOf", "oneOf"}:
        yield schema


def _inner(schema: Schema, sections: Schema, path: tuple[str, ...]) -> Iterator[tuple[tuple, Schema]]:
    """The sections that a setting holds."""
    for one in _alternatives(schema):
        if "$ref" in one:
            yield path, sections[one["$ref"].rpartition("/")[2]]
        elif isinstance(entries := one.get("additionalProperties"), dict):
            yield from _inner(entries, sections, (*path, "*"))


def _forms(schema: Schema, sections: Schema) -> Iterator[str]:
    for one in _alternatives(schema):
        if "$ref" in one:
            section = sections[one["$ref"].rpartition("/")[2]]
            yield from [f"its `{next(iter(section['properties']))}`"] * ("string" in section["type"]) + ["pairs"]
        elif one.keys() & {"const", "enum"}:
            yield from (f"`{value}`" for value in one.get("enum", [one.get("const")]))
        for kind in [one["type"]] if isinstance(one.get("type"), str) else one.get("type", ()):
            if kind != "null" and not one.keys() & {"const", "enum"}:
                yield _of_type(kind, one)


def _of_type(kind: str, schema: Schema) -> str:
    if most := schema.get("maxItems") or schema.get("maxProperties"):
        return f"a list of up to {most}" if kind == "array" else f"up to {most} pairs"
    bounds = [f"{sign} {schema[name]:,}" for name, sign in BOUNDS.items() if abs(schema.get(name, 2**63)) < 2**63]
    return f"{TYPES[kind]} {' and '.join(bounds)}".strip()


if __name__ == "__main__":
    print(reference(), end="")
