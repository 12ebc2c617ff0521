"""What follows from the truths of the training events."""

from pathlib import Path

from voxmill.errors import UserError
from voxmill.stages.derived import write_configuration
from voxmill.stages.events.work import EventContext


def configure(context: EventContext, result: Path) -> None:
    task = context.run.settings.task
    datasets = sorted(context.run.of_splits("train"), key=lambda dataset: dataset.key())
    truth = context.stored("truth", *datasets)
    derived = {f"task.{name}": found for name, found in task.derive(truth).items()}
    if not (mean_weight := float(context.stored("weight", *datasets).mean())):
        raise UserError(f"task.weight: {task.weight} is 0 in all training events. Name another column.")
    write_configuration(context, result, derived, list(task.balance(truth)), mean_weight=mean_weight)
