"""What a network says of an event: its class, a value, or a direction."""

from typing import Annotated, Any

from pydantic import BeforeValidator

from voxmill.errors import suggest
from voxmill.settings import config_error
from voxmill.tasks._heads.classes import Classes
from voxmill.tasks._heads.direction import Direction
from voxmill.tasks._heads.head import Head
from voxmill.tasks._heads.regression import Regression


def _of_its_kind(given: Any) -> Any:
    kinds: dict[str, type[Head]] = {"classes": Classes, "regression": Regression, "direction": Direction}
    if isinstance(given, Head):
        return given
    if not isinstance(given, dict) or not given.get("kind"):
        raise config_error(f"this is missing. Give one of {', '.join(kinds)}.", "kind")
    if (kind := str(given["kind"])) not in kinds:
        raise config_error(f'there is no head "{kind}". {suggest(kind, kinds)}', "kind")
    return kinds[kind].model_validate(given)


AnyHead = Annotated[Classes | Regression | Direction, BeforeValidator(_of_its_kind)]
