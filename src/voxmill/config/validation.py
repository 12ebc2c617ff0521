"""Plain data to a checked experiment, or to one message that says what to mend."""

from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from voxmill.config.events import EventExperiment
from voxmill.config.images.experiment import ImageExperiment
from voxmill.config.schema import Experiment
from voxmill.errors import UserError, error_prefix, format_value
from voxmill.settings import BaseConfig
from voxmill.tasks import task_class

EXPERIMENTS: dict[str, type[Experiment]] = {"images": ImageExperiment, "events": EventExperiment}
S = TypeVar("S", bound=BaseConfig)
_EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a list in [brackets]",
    "tuple": "a list in [brackets]",
    "dict": "`key: value` pairs",
}


def validate_experiment(settings: dict[str, Any]) -> Experiment:
    task = settings.get("task")
    if not isinstance(task, dict) or not task.get("kind"):
        # A misspelt `task` is better named as that.
        if settings.keys() - ImageExperiment.model_fields.keys():
            validate_config(ImageExperiment, settings)
        raise UserError("task.kind: this is missing. Write `task: {kind: affinities}`, or another kind.")
    with error_prefix("task.kind"):
        data = task_class(str(task["kind"])).data
    return validate_config(EXPERIMENTS[data], settings)


def validate_config(section: type[S], settings: dict[str, Any]) -> S:
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise UserError(_message(error.errors()[0])) from None


def _message(error: ErrorDetails) -> str:
    context, kind = error.get("ctx", {}), error["type"]
    parts = [*error["loc"], context.get("key", "")]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in parts if part not in ("", "[key]"))
    given = format_value(error["input"])
    if kind == "voxmill":
        cause = context["message"]
    elif kind == "missing":
        cause = "this is missing. Add it."
    elif kind in ("too_short", "too_long"):
        bound = f"at least {context['min_length']}" if kind == "too_short" else f"at most {context['max_length']}"
        cause = f"{given} has the wrong length. Give {bound} entries."
    elif expected := _EXPECTED.get(kind.split("_")[0]):
        cause = f"{given} has the wrong type. Give {expected}."
    else:
        cause = f"{given} is not allowed. {error['msg'].replace('Input should', 'It must')}."
    return f"{key.removeprefix('.')}: {cause}"
