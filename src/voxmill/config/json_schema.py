"""The config's JSON Schema, for completion in editors. `voxmill check` knows more than it can say."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from voxmill.config.schema import Experiment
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
    models: Any = [(model, "validation") for model in (Experiment, *tasks.values())]
    sections = models_json_schema(models, schema_generator=_Plain)[1]["$defs"]
    for kind, task in tasks.items():
        sections[task.__name__]["properties"]["kind"] = {"const": kind}
    sections["Task"] = {"anyOf": [{"$ref": f"#/$defs/{task.__name__}"} for task in tasks.values()]}
    for setting in (setting for section in sections.values() for setting in section.get("properties", {}).values()):
        if "$ref" in setting:
            setting.pop("default", None)
    root = sections.pop("Experiment") | {"title": "A voxmill experiment", "$defs": sections}
    return json.dumps({"$schema": GenerateJsonSchema.schema_dialect} | root, indent=1, ensure_ascii=False) + "\n"
