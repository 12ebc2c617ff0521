"""Settings that name the user's own code, and the values that are passed to it."""

import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from voxmill.config.reading import UnquotedText
from voxmill.settings import SchemaAlternative, config_error

SAVED_MODEL = ".pt2"


def is_import_path(kind: str) -> bool:
    return "." in kind or ":" in kind


def _typed(value: Any) -> Any:
    """No schema says what these are, so text without quotes is read as YAML 1.2 reads it.

    >>> _typed({"rate": UnquotedText("1e-4"), "sides": [UnquotedText("010"), UnquotedText("true")], "quoted": "3"})
    {'rate': 0.0001, 'sides': [10, True], 'quoted': '3'}
    """
    if isinstance(value, dict):
        return {str(key): _typed(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, UnquotedText):
        return value
    if re.fullmatch(r"[-+]?\d{1,100}", value):
        return int(value)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value) and math.isfinite(float(value)):
        return float(value)
    if value.lower() in ("yes", "no", "on", "off") or re.fullmatch(r"[-+]?\.(inf|nan)|[-+.\d]+e\+?\d+", value.lower()):
        raise config_error(
            f"{value} could be read in two ways. Write true, false or a finite number, or put it in quotes."
        )
    return {"true": True, "false": False, "null": None}.get(value.lower(), None if value == "None" else str(value))


def _by_parameter(given: Any) -> Any:
    wired = _typed(dict(enumerate(given)) if isinstance(given, list) else given)
    for name, source in wired.items() if isinstance(wired, dict) else ():
        if isinstance(source, dict) and list(source) != ["constant"]:
            raise config_error("give a name, a number, a list of numbers, or {constant: VALUE}.", key=name)
        if isinstance(source, list) and not _is_numeric(source):
            raise config_error("a list here becomes a tensor, so give numbers, or write {constant: [...]}.", key=name)
    return wired


def _is_numeric(values: Any) -> bool:
    return all(map(_is_numeric, values)) if isinstance(values, list) else isinstance(values, int | float)


def _tensor_name(name: str) -> str:
    if not re.fullmatch(r"\w+([.-]\w+)*", name):
        raise config_error(f'"{name}" cannot name a tensor. Use letters, digits and underscores.')
    return name


Arguments = Annotated[dict[str, Any], BeforeValidator(_typed)]
Wiring = Annotated[dict[str, Any], BeforeValidator(_by_parameter), SchemaAlternative('{"type": "array"}')]
TensorName = Annotated[str, AfterValidator(_tensor_name)]
