"""The config's JSON Schema, for completion in editors. `voxmill check` tests more than a schema can express."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from voxmill.config.experiment import Experiment
from voxmill.tasks import kinds, task_class

_BOUNDS = {"gt": "exclusiveMinimum", "ge": "minimum", "lt": "exclusiveMaximum", "le": "maximum"}


class _Plain(GenerateJsonSchema):
    """A generator that leaves out titles, and keeps the settings in their order."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        """Keep the settings in their order, and spell the bounds that pydantic leaves in its own words."""
        if isinstance(value, list):
            return list(map(self.sort, value))
        if not isinstance(value, dict):
            return value
        return {_BOUNDS.get(key, key): self.sort(inner) for key, inner in value.items()}


def json_schema(experiments: Mapping[str, type[Experiment]]) -> str:
    """Return the schema as text. `experiments` has the config's class for each kind of data, the default first."""
    tasks = {kind: task_class(kind) for kind in kinds()}
    models: Any = [(model, "validation") for model in (*experiments.values(), *tasks.values())]
    sections = models_json_schema(models, schema_generator=_Plain)[1]["$defs"]
    for kind, task in tasks.items():
        sections[task.__name__]["properties"]["kind"] = {"const": kind}
    for section in sections.values():
        for setting in section.get("properties", {}).values():
            if "$ref" in setting:
                setting.pop("default", None)

    choice: dict[str, Any] = {}
    for data, experiment in experiments.items():
        data_tasks = {kind: task for kind, task in tasks.items() if task.data == data}
        task_setting = sections[experiment.__name__]["properties"]["task"]
        sections[experiment.__name__]["properties"]["task"] = {"anyOf": list(map(_reference, data_tasks.values()))}
        base_name = task_setting["$ref"].rpartition("/")[2]
        if base_name not in [task.__name__ for task in tasks.values()]:
            del sections[base_name]
        is_of_data = {
            "required": ["task"],
            "properties": {"task": {"properties": {"kind": {"enum": list(data_tasks)}}}},
        }
        choice = (
            {"if": is_of_data, "then": _reference(experiment), "else": choice} if choice else _reference(experiment)
        )
    root = {"$schema": GenerateJsonSchema.schema_dialect, "title": "A voxmill experiment", **choice, "$defs": sections}
    return json.dumps(root, indent=1, ensure_ascii=False) + "\n"


def _reference(section: type) -> dict[str, str]:
    return {"$ref": f"#/$defs/{section.__name__}"}
