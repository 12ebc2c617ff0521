"""The config's JSON Schema, for completion in editors. `voxmill check` knows more than it can say."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from voxmill.config.validation import EXPERIMENTS
from voxmill.tasks import kinds, task_class

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


class _Plain(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        """Keep the settings in their order, and spell the bounds that pydantic leaves in its own words."""
        if isinstance(value, list):
            return list(map(self.sort, value))
        if not isinstance(value, dict):
            return value
        return {_BOUNDS.get(key, key): self.sort(inner) for key, inner in value.items()}


def json_schema() -> str:
    tasks = {kind: task_class(kind) for kind in kinds()}
    models: Any = [(model, "validation") for model in (*EXPERIMENTS.values(), *tasks.values())]
    sections = models_json_schema(models, schema_generator=_Plain)[1]["$defs"]
    for kind, task in tasks.items():
        sections[task.__name__]["properties"]["kind"] = {"const": kind}
    sections["ImageTask"] = {"anyOf": [_reference(task) for task in tasks.values() if task.data == "images"]}
    for setting in (setting for section in sections.values() for setting in section.get("properties", {}).values()):
        if "$ref" in setting:
            setting.pop("default", None)
    of_events = {"required": ["task"], "properties": {"task": {"properties": {"kind": {"const": "events"}}}}}
    root = {"$schema": GenerateJsonSchema.schema_dialect, "title": "A voxmill experiment", "if": of_events}
    root |= {"then": _reference(EXPERIMENTS["events"]), "else": _reference(EXPERIMENTS["images"]), "$defs": sections}
    return json.dumps(root, indent=1, ensure_ascii=False) + "\n"


def _reference(section: type) -> dict[str, str]:
    return {"$ref": f"#/$defs/{section.__name__}"}
