"""Transfer learning: loading weights from elsewhere, and freezing parts of a network."""

import fnmatch
import io
import re
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load as load_safetensors
from torch import Tensor, nn

from voxmill.errors import UserError, format_shape, suggest
from voxmill.models.combined import member_weights
from voxmill.training.checkpoints import passes_checksums

# Where voxmill and gunpowder, Lightning, and STEm-Seg keep the weights in their files.
WEIGHTS = ("model_state_dict", "state_dict", "model")
# The prefixes that DataParallel and torch.compile add to the names of weights.
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")
NAMES_SHOWN = 8


def read_weights(file: Path) -> tuple[dict[str, Any], dict[str, Any], int | None]:
    """Return the model's weights in a file, the loss's weights, and the iteration that they are from, if known."""
    advice = "Save them with torch.save(model.state_dict(), FILE)."
    stored = file.read_bytes()
    try:
        is_intact = not zipfile.is_zipfile(io.BytesIO(stored)) or passes_checksums(stored)
        is_safetensors = stored[8:9] == b"{"
        content: Any = (
            load_safetensors(stored) if is_safetensors else torch.load(io.BytesIO(stored), "cpu", weights_only=True)
        )
    except Exception as error:
        raise UserError(f"{file} is damaged, or holds more than weights. {advice}") from error
    if not is_intact:
        raise UserError(f"{file} is damaged: its checksums do not match. Copy it again.")
    weights = None
    if isinstance(content, dict):
        weights = next((content[key] for key in WEIGHTS if key in content), content)
    if not isinstance(weights, Mapping) or not any(isinstance(value, Tensor) for value in weights.values()):
        raise UserError(f"{file} holds no weights. {advice}")
    if isinstance(content.get("members"), list):
        # One network can start from only one member of an ensemble.
        weights = member_weights(weights, 0)
    in_name = re.search(r"_checkpoint_(\d+)$", file.stem if file.suffix in (".pt", ".pth") else file.name)
    iteration = content.get("iteration", int(in_name[1]) if in_name else None)
    return dict(weights), content.get("loss_state_dict", {}), iteration


def without_wrappers(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Return weights by their names without the prefixes of DataParallel and torch.compile."""
    return {WRAPPERS.sub("", name): value for name, value in weights.items()}


def load_matching_weights(module: nn.Module, offered: Mapping[str, Any]) -> tuple[set[str], list[str]]:
    """Load those of the offered weights whose names and shapes fit the module.

    Returns:
        The names of the weights that were loaded, and a line of text for each reason why others were not.
    """
    current = module.state_dict()
    bare = without_wrappers(offered)
    bare_names = {name: WRAPPERS.sub("", name) for name in current}
    matched = {name: bare[bare_name] for name, bare_name in bare_names.items() if bare_name in bare}
    unused = bare.keys() - bare_names.values()
    fitting = {
        name: value
        for name, value in matched.items()
        if getattr(value, "shape", 0) == getattr(current[name], "shape", 0)
    }
    module.load_state_dict(fitting, strict=False)
    left_out = {
        "of another shape": [
            f"{name} ({format_shape(value.shape)}, not {format_shape(current[name].shape)})"
            for name, value in matched.items()
            if name not in fitting
        ],
        "not in the file": [name for name in current if name not in matched],
        "only in the file": [name for name in bare if name in unused],
    }
    return set(fitting), [f"{cause}: {format_names(names)}" for cause, names in left_out.items() if names]


def freeze(model: nn.Module, patterns: Iterable[str]) -> None:
    """Stop the parts of a model that match any pattern from learning.

    A pattern names a submodule, with all that is in it, or a parameter. `*` stands for any characters.
    """
    parts = dict(model.named_modules())
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matches = re.compile("|".join(map(fnmatch.translate, (pattern, f"{pattern}.*")))).match
        if not any(map(matches, [*parts, *parameters])):
            raise UserError(f'the model has no part "{pattern}". {suggest(pattern, filter(None, parts))}')
        for name in filter(matches, parameters):
            parameters[name].requires_grad_(False)
        for name in filter(matches, parts):
            # Only modules that keep running statistics leave training mode. Dropout in a frozen part goes on.
            if next(parts[name].buffers(recurse=False), None) is not None:
                parts[name].training = False


def format_names(names: Sequence[str]) -> str:
    """Return the first few names as text, with the number of the others."""
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more
