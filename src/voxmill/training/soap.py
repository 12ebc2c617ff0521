"""SOAP: Adam in the eigenbasis of the gradient's covariance along each axis of a weight (Vyas et al., ICLR 2025)."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


class Soap(torch.optim.Optimizer):
    """A kernel has three axes: outputs, inputs and places. A weight with no axis to turn gets plain AdamW.

    An axis of more than `longest` entries is not turned, since the cost grows with its length. The bases are
    renewed in each of the first `every` steps, and then once in so many.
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
        own = {"betas": tuple(betas), "every": every, "longest": longest}
        super().__init__(params, {"lr": lr, "eps": eps, "weight_decay": weight_decay} | own)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for dtype in {weight.dtype for weight in self.param_groups[-1]["params"]} - {torch.float32, torch.float64}:
            raise ValueError(f"SOAP cannot train weights of {dtype}. Write `optimizer: AdamW`")

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._move(weight, weight.grad, group)
        return loss

    def _move(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if gradient.is_sparse:
            raise ValueError("SOAP cannot follow sparse gradients. Make them dense, or write `optimizer: SGD`")
        state = self.state[weight]
        fast, slow = group["betas"]
        if not state:
            state |= _initial(weight, group["longest"])
        state["step"] = step = state["step"] + 1
        turned = _observe(gradient, state["bases"], state["covariances"], slow)
        mean = state["mean"].lerp_(turned, 1 - fast)
        square = state["square"].lerp_(turned.square(), 1 - slow)
        unbiasing = math.sqrt(1 - slow**step)
        direction = _turn(mean / square.sqrt().add_(group["eps"] * unbiasing), state["bases"], back=True)
        # Turning would spread the step to entries whose gradient is masked.
        direction = direction.view(weight.shape) * (gradient != 0)
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.add_(direction, alpha=-group["lr"] * unbiasing / (1 - fast**step))
        if step < group["every"] or step % group["every"] == 0:
            _renew(state)


def _initial(weight: Tensor, longest: int) -> dict[str, Any]:
    """Each axis has a square matrix, or else its length."""
    sides = [side for side in (*weight.shape[:2], math.prod(weight.shape[2:])) if side > 1]
    like: dict[str, Any] = {"dtype": weight.dtype, "device": weight.device}
    bases = [torch.eye(side, **like) if side <= longest else side for side in sides]
    bases = bases if len(sides) > 1 and min(sides) <= longest else []
    covariances = [torch.zeros_like(basis) if isinstance(basis, Tensor) else None for basis in bases]
    moments = {name: torch.zeros(weight.numel(), **like) for name in ("mean", "square")}
    return {"step": 0, "bases": bases, "covariances": covariances} | moments


def _turn(values: Tensor, bases: Sequence[Tensor | int], back: bool = False) -> Tensor:
    """Each product turns the first axis and makes it the last, so that nothing need be copied in between."""
    for basis in bases:
        if isinstance(basis, Tensor):
            values = values.reshape(len(basis), -1).T @ (basis.T if back else basis)
        else:
            values = values.reshape(basis, -1).T
    return values.reshape(-1)


def _observe(gradient: Tensor, bases: Sequence[Tensor | int], covariances: Sequence[Any], decay: float) -> Tensor:
    """Turn it, and update the covariances on the way: turning the other axes leaves that of an axis as it is."""
    gradient = gradient.reshape(-1)
    for basis, covariance in zip(bases, covariances):
        if covariance is not None:
            rows = gradient.view(len(covariance), -1)
            covariance.addmm_(rows, rows.T, beta=decay, alpha=1 - decay)
        gradient = _turn(gradient, [basis])
    return gradient


def _renew(state: dict[str, Any]) -> None:
    """One round of orthogonal iteration. The moments move to the new bases, as if the old had been exact."""
    changes = list(state["bases"])
    for axis, (basis, covariance) in enumerate(zip(changes, state["covariances"])):
        if covariance is not None:
            state["bases"][axis] = torch.linalg.qr(covariance @ basis).Q
            changes[axis] = basis.T @ state["bases"][axis]
    state["mean"] = _turn(state["mean"], changes)
    state["square"] = _turn(state["square"], [c.square() if isinstance(c, Tensor) else c for c in changes])
