"""SOAP: Adam in the eigenbasis of the gradient's covariance along each axis of a weight (Vyas et al., ICLR 2025)."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class Soap(torch.optim.Optimizer):
    """The SOAP optimizer, with decoupled weight decay.

    A convolution's kernel counts as three axes: outputs, inputs and positions. The gradient is rotated into the
    eigenbasis of each. An axis of more than `longest` entries is not rotated, since the cost grows with its length, and
    a weight with no axis to rotate gets plain AdamW. The bases are renewed in each of the first `every` steps, and from
    then on once in `every` steps.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        every: int = 10,
        longest: int = 128,
    ) -> None:
        if not all(0 <= beta < 1 for beta in betas) or every < 1:
            raise ValueError("give betas from 0 to below 1, and an `every` of at least 1")
        soap_defaults = {"betas": tuple(betas), "every": every, "longest": longest}
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay} | soap_defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group of weights, which must be float32 or float64."""
        super().add_param_group(param_group)
        for weight in self.param_groups[-1]["params"]:
            if weight.dtype not in (torch.float32, torch.float64):
                raise ValueError(f"SOAP cannot train weights of {weight.dtype}. Write `optimizer: AdamW`")

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update each weight that has a gradient, and return the loss from `closure` if one is given."""
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, weight.grad, group)
        return loss

    def _move(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        """Update one weight by Adam's rule in the rotated space."""
        if gradient.is_sparse:
            raise ValueError("SOAP cannot follow sparse gradients. Make them dense, or write `optimizer: SGD`")
        state = self.state[weight]
        beta1, beta2 = group["betas"]
        if not state:
            state |= _initial(weight, group["longest"])
        state["step"] = step = state["step"] + 1
        rotated = _observe(gradient, state["bases"], state["covariances"], beta2)
        mean = state["mean"].lerp_(rotated, 1 - beta1)
        square = state["square"].lerp_(rotated.square(), 1 - beta2)
        bias_correction = math.sqrt(1 - beta2**step)
        direction = _rotate(mean / square.sqrt().add_(group["eps"] * bias_correction), state["bases"], back=True)
        # Rotating back would spread the update to entries whose gradient is masked.
        direction = direction.view(weight.shape) * (gradient != 0)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(direction, alpha=-group["lr"] * bias_correction / (1 - beta1**step))
        if step < group["every"] or step % group["every"] == 0:
            _renew(state)


def _initial(weight: Tensor, longest: int) -> dict[str, Any]:
    """Return a weight's first state. Each axis has a square matrix as its basis, or its length if it is not rotated."""
    sides = [side for side in (*weight.shape[:2], math.prod(weight.shape[2:])) if side > 1]
    like: dict[str, Any] = {"dtype": weight.dtype, "device": weight.device}
    bases = [torch.eye(side, **like) if side <= longest else side for side in sides]
    if len(sides) < 2 or min(sides) > longest:
        bases = []
    covariances = [torch.zeros_like(basis) if isinstance(basis, Tensor) else None for basis in bases]
    moments = {name: torch.zeros(weight.numel(), **like) for name in ("mean", "square")}
    return {"step": 0, "bases": bases, "covariances": covariances} | moments


def _rotate(values: Tensor, bases: Sequence[Tensor | int], back: bool = False) -> Tensor:
    """Rotate values into the bases, or `back` out of them, and return them flat.

    Each product rotates the first axis and makes it the last, so that nothing need be copied in between.
    """
    for basis in bases:
        if isinstance(basis, Tensor):
            values = values.reshape(len(basis), -1).T @ (basis.T if back else basis)
        else:
            values = values.reshape(basis, -1).T
    return values.reshape(-1)


def _observe(gradient: Tensor, bases: Sequence[Tensor | int], covariances: Sequence[Any], decay: float) -> Tensor:
    """Return the rotated gradient, and update the covariances on the way.

    That is possible because rotating the other axes leaves the covariance of an axis as it is.
    """
    gradient = gradient.reshape(-1)
    for basis, covariance in zip(bases, covariances):
        if covariance is not None:
            rows = gradient.view(len(covariance), -1)
            covariance.addmm_(rows, rows.T, beta=decay, alpha=1 - decay)
        gradient = _rotate(gradient, [basis])
    return gradient


def _renew(state: dict[str, Any]) -> None:
    """Renew the bases by one round of orthogonal iteration.

    The moments move to the new bases, as if the old ones had been exact.
    """
    changes = list(state["bases"])
    for axis, (basis, covariance) in enumerate(zip(changes, state["covariances"])):
        if covariance is not None:
            state["bases"][axis] = torch.linalg.qr(covariance @ basis).Q
            changes[axis] = basis.T @ state["bases"][axis]
    state["mean"] = _rotate(state["mean"], changes)
    squared_changes = [change.square() if isinstance(change, Tensor) else change for change in changes]
    state["square"] = _rotate(state["square"], squared_changes)
