"""Callbacks, which do all in training that is not needed to take a step, and one step as they see it."""

from dataclasses import dataclass, field

from voxmill.training.objective import MicroBatch


@dataclass
class Step:
    """One iteration. Callbacks may add to its scalars, and end the run by making it the `last`."""

    iteration: int
    first: bool = False
    last: bool = False
    scalars: dict[str, float] = field(default_factory=dict)
    micro_batches: list[MicroBatch] = field(default_factory=list)
    """This process's micro-batches. Their results keep gradients, which are too large by `gradient_scale`."""
    gradient_scale: float = 1.0
    next_step_queued: bool = False
    """Whether a GPU has been given the next step already, so that the weights are no longer those of this one."""

    def due(self, every: int) -> bool:
        """Tell whether it is the last step or a multiple of `every`. With an `every` of 0, none is."""
        return every > 0 and (self.last or self.iteration % every == 0)


class Callback:
    """Something that the trainer calls after each step, such as validation or a logger."""

    def needs_weights(self, step: Step) -> bool:
        """Tell whether it will read the weights after that step. The trainer then waits with the next one."""
        return False

    def on_step_end(self, step: Step) -> None:
        """Act on a step whose losses are known and finite."""
        raise NotImplementedError


class Diverged(Exception):
    """Something in `step` was not finite. No checkpoint holds its effects."""

    def __init__(self, step: Step, what: str) -> None:
        super().__init__(f"{what} at iteration {step.iteration}")
        self.step = step
