"""The mean image of each input, from the sums of its files."""

from pathlib import Path

from voxmill.sampling.centring import Sum
from voxmill.stages.work import JobContext, read_arrays, write_arrays


def centre(context: JobContext, result: Path) -> None:
    def parts(keys: list[str]) -> Sum:
        return Sum.merge(Sum(**read_arrays(context.plan.paths.sums(key))) for key in keys)

    write_arrays(result, {name: parts(keys).mean for name, keys in context.run.sums.items()})
