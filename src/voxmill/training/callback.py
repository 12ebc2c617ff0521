"""One iteration, as observers see it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from voxmill.training.objective import MicroBatch


@dataclass
class Step:
    """Observers may add to its scalars, and end the run by making it the `last`."""

    iteration: int
    first: bool = False
    last: bool = False
    scalars: dict[str, float] = field(default_factory=dict)
    passes: list[MicroBatch] = field(default_factory=list)
    """This process's own. Their results keep their gradients, which are too large by `gain`."""
    gain: float = 1.0
    next_step_queued: bool = False
    """Whether the next step has begun already. An observer must then leave the weights alone."""

    def due(self, every: int) -> bool:
        """Never, if `every` is 0."""
        return every > 0 and (self.last or self.iteration % every == 0)


Callback = Callable[[Step], None]


class Diverged(Exception):
    """Something in `step` was not finite. No checkpoint holds its effects."""

    def __init__(self, step: Step, what: str) -> None:
        super().__init__(f"{what} at iteration {step.iteration}")
        self.step = step
