"""Validation of settings, with one message that says what to mend, and access to them by dotted key.

A dotted key is a path through the sections of the config, such as `training.optimizer.lr`.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from voxmill.config.experiment import Experiment
from voxmill.errors import UserError, error_prefix, format_value
from voxmill.settings import BaseConfig, flatten, parse_switch
from voxmill.tasks import task_class
from voxmill.tasks._base import Task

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
E = TypeVar("E", bound=Experiment)


def task_class_in(settings: Mapping[str, Any]) -> type[Task]:
    """Return the class of the task that a config's content names."""
    task = settings.get("task")
    if not isinstance(task, dict) or not task.get("kind"):
        raise UserError("this is missing. Write `task: {kind: affinities}`, or another kind.", key="task.kind")
    with error_prefix(key="task.kind"):
        return task_class(str(task["kind"]))


def validate_config(section: type[S], settings: dict[str, Any]) -> S:
    """Return settings as an instance of their class, or raise a `UserError` for the first that is wrong."""
    try:
        return section.model_validate(settings)
    except ValidationError as error:
        raise _as_user_error(error.errors()[0]) from None


def _as_user_error(error: ErrorDetails) -> UserError:
    context = error.get("ctx", {})
    kind = error["type"]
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
    return UserError(cause, key.removeprefix("."))


def as_data(experiment: Experiment) -> dict[str, Any]:
    """Return every setting as plain data, in a form that reads back as the same experiment."""
    return experiment.model_dump(mode="json")


def with_values(experiment: E, values: Mapping[str, Any]) -> E:
    """Return the experiment with other values at those dotted keys."""
    # The task's kind may change, and another has other defaults.
    settings = as_data(experiment) | {"task": experiment.task.model_dump(mode="json", exclude_unset=True)}
    # As JSON, a sweep's values would forget that they stood without quotes.
    settings["sweep"] = experiment.sweep.model_dump()
    # A section comes before the settings in it, whatever their order.
    for key, value in sorted(values.items(), key=lambda pair: pair[0].count(".")):
        for outer, outer_value in values.items():
            if key.startswith(f"{outer}.") and parse_switch(outer_value) is None:
                raise UserError(f"{outer} is switched off, and {key} would switch it on. Make each case a variant.")
        section, name = _locate(settings, key)
        names_a_kind = isinstance(value, str) and isinstance(section.get(name), dict) and "kind" in section[name]
        section[name] = section[name] | {"kind": value} if names_a_kind else value
    data = task_class_in(settings).data
    if data != experiment.task.data:
        raise UserError(f"this task is for {data}. Give it an experiment of its own.", key="task.kind")
    return validate_config(type(experiment), settings)


def with_variant(experiment: Experiment, changes: Mapping[str, Any]) -> Experiment:
    """Return the experiment with a variant's changes merged in, whether they are nested or dotted.

    Of a task of another kind, only the classes are kept.
    """
    task = experiment.task.model_dump(mode="json", exclude_unset=True)
    changes = flatten(changes, keep_empty=True)
    kind = changes.get("task.kind", task["kind"])
    if kind != task["kind"]:
        with error_prefix(key="task.kind"):
            takes_classes = "classes" in task_class(str(kind)).model_fields
        task = {"classes": task["classes"]} if takes_classes and "classes" in task else {}
    # An empty section changes nothing, unless it switches one on.
    changes = {key: value for key, value in changes.items() if value != {} or get_setting(experiment, key) is None}
    return with_values(experiment, {"task": task} | changes)


def with_derived(experiment: E, values: Mapping[str, Any]) -> E:
    """Return the experiment with those values filled in, wherever it leaves a setting `auto`."""
    settings = as_data(experiment)
    for key, value in values.items():
        section, name = _locate(settings, key)
        section[name] = value if section.get(name) is None else section[name]
    return validate_config(type(experiment), settings)


def get_setting(experiment: Experiment, key: str) -> Any:
    """Return the value at a dotted key, or `None` if it is absent or `auto`."""
    section, name = _locate(experiment.model_dump(mode="json", include={key.partition(".")[0]}), key)
    return section.get(name)


def _locate(section: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the innermost section of a dotted key, made if it is absent, and the name in it.

    Datasets may have dots in their names.
    """
    if key in section or "." not in key:
        return section, key
    head = max((name for name in section if key.startswith(f"{name}.")), key=len, default=key.split(".")[0])
    inner = parse_switch(section.get(head))
    if isinstance(inner, dict):
        section[head] = dict(inner)
    elif isinstance(inner, str):
        section[head] = {"kind": inner}
    else:
        section[head] = {}
    return _locate(section[head], key.removeprefix(f"{head}."))
