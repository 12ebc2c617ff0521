"""SOAP: Adam in the eigenbasis of the gradient's covariance along each axis of a weight (Vyas et al., ICLR 2025).

Launching an operator on a GPU takes longer than most of SOAP's small products do. So weights of one shape are stacked
for batched products, and each element-wise operator is applied to all stacks at once.
"""

import math
from collections import defaultdict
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
        self._stacks: dict[tuple[int, ...], _Stack] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take another state, as `load_state_dict` does. The stacks are made anew from it."""
        super().__setstate__(state)
        self._stacks = {}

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
        previous_stacks = self._stacks
        self._stacks = {}
        for group in self.param_groups:
            # A weight that lacked a gradient in some steps is behind the others, and has another bias correction.
            updated_together = defaultdict(list)
            for weights in self._stackable_weights(group):
                states = [self.state[weight] for weight in weights]
                identities = tuple(map(id, weights))
                stack = self._stacks[identities] = previous_stacks.get(identities) or _Stack(weights, states)
                for state in states:
                    state["step"] += 1
                updated_together[states[0]["step"], weights[0].dtype, weights[0].device].append(stack)
            for (step, _, _), stacks in updated_together.items():
                _update(stacks, step, group)
        return loss

    def _stackable_weights(self, group: dict[str, Any]) -> Iterable[list[Tensor]]:
        """Return the weights that have a gradient, in lists of those that differ only in their values."""
        alike = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if weight.grad.is_sparse:
                raise ValueError("SOAP cannot follow sparse gradients. Make them dense, or write `optimizer: SGD`")
            state = self.state[weight]
            if not state:
                state |= _initial_state(weight, group["longest"])
            alike[weight.shape, weight.stride(), weight.dtype, weight.device, state["step"]].append(weight)
        return alike.values()


def _initial_state(weight: Tensor, longest: int) -> dict[str, Any]:
    """Return a weight's first state. Each axis has a square matrix as its basis, or its length if it is not rotated."""
    sides = [side for side in (*weight.shape[:2], math.prod(weight.shape[2:])) if side > 1]
    like: dict[str, Any] = {"dtype": weight.dtype, "device": weight.device}
    bases = [torch.eye(side, **like) if side <= longest else side for side in sides]
    if len(sides) < 2 or min(sides) > longest:
        bases = []
    covariances = [torch.zeros_like(basis) if isinstance(basis, Tensor) else None for basis in bases]
    moments = {name: torch.zeros_like(weight) for name in ("mean", "square")}
    return {"step": 0, "bases": bases, "covariances": covariances} | moments


def _update(stacks: Sequence["_Stack"], step: int, group: dict[str, Any]) -> None:
    """Update the weights of these stacks by Adam's rule in the rotated space."""
    beta1, beta2 = group["betas"]
    gradients = [stack.to_rows([weight.grad for weight in stack.weights]) for stack in stacks]
    rotated = [stack.observe(gradient, beta2) for stack, gradient in zip(stacks, gradients)]

    means = [stack.mean for stack in stacks]
    squares = [stack.square for stack in stacks]
    torch._foreach_lerp_(means, rotated, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, rotated, rotated, 1 - beta2)
    del rotated

    bias_correction = math.sqrt(1 - beta2**step)
    denominators = torch._foreach_sqrt(squares)
    torch._foreach_add_(denominators, group["eps"] * bias_correction)
    directions = list(torch._foreach_div(means, denominators))
    del denominators
    for number, stack in enumerate(stacks):
        directions[number] = _rotate(directions[number], stack.bases, back=True)

    # Rotating back would spread the update to entries whose gradient is masked.
    has_gradient = torch._foreach_sign(gradients)
    torch._foreach_abs_(has_gradient)
    torch._foreach_mul_(directions, has_gradient)

    weights = [weight for stack in stacks for weight in stack.weights]
    updates = [update for stack, direction in zip(stacks, directions) for update in stack.like_weights(direction)]
    torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
    torch._foreach_add_(weights, updates, alpha=-group["lr"] * bias_correction / (1 - beta1**step))

    if step < group["every"] or step % group["every"] == 0:
        for stack in stacks:
            stack.renew_bases()


class _Stack:
    """Weights of one shape and layout, with their states stacked along a new first axis.

    Gradients and moments have one flat row for each weight, in the order of the weight's memory. So a channels-last
    kernel is never rearranged: its axes are taken as outputs, positions and inputs.

    The tensors in each weight's own state become views of the stack's, so a checkpoint knows nothing of stacks.
    """

    def __init__(self, weights: list[Tensor], states: list[dict[str, Any]]) -> None:
        self.weights = weights
        first = weights[0]
        self.is_channels_last = first.ndim > 2 and not first.is_contiguous() and first.movedim(1, -1).is_contiguous()
        self.shape_in_memory = first.movedim(1, -1).shape if self.is_channels_last else first.shape

        # Checkpoints of version 0.1 have flat moments.
        self.mean = self.to_rows([state["mean"].reshape(first.shape) for state in states]).clone()
        self.square = self.to_rows([state["square"].reshape(first.shape) for state in states]).clone()
        for state, mean, square in zip(states, self.like_weights(self.mean), self.like_weights(self.square)):
            state |= {"mean": mean, "square": square}

        axes = list(range(len(states[0]["bases"])))
        if self.is_channels_last:
            axes[-2:] = reversed(axes[-2:])
        self.bases: list[Tensor | int] = [_stack_axis(states, "bases", axis) for axis in axes]
        self.covariances: list[Tensor | None] = [_stack_axis(states, "covariances", axis) for axis in axes]

    def to_rows(self, tensors: Sequence[Any]) -> Tensor:
        """Return tensors of the weights' shape as the rows of one matrix. That of a single tensor may be a view."""
        if self.is_channels_last:
            tensors = [tensor.movedim(1, -1) for tensor in tensors]
        stacked = torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0].contiguous()
        return stacked.reshape(len(tensors), -1)

    def like_weights(self, rows: Tensor) -> Sequence[Tensor]:
        """Return a view of each row that has the weights' shape and layout."""
        stacked = rows.view(len(self.weights), *self.shape_in_memory)
        return (stacked.movedim(-1, 2) if self.is_channels_last else stacked).unbind()

    def observe(self, gradients: Tensor, decay: float) -> Tensor:
        """Return the rotated gradients, and update the covariances on the way.

        That is possible because rotating the other axes leaves the covariance of an axis as it is.
        """
        for basis, covariance in zip(self.bases, self.covariances):
            if covariance is not None:
                matrices = gradients.view(*covariance.shape[:2], -1)
                covariance.baddbmm_(matrices, matrices.mT, beta=decay, alpha=1 - decay)
            gradients = _rotate(gradients, [basis])
        return gradients

    def renew_bases(self) -> None:
        """Renew the bases by one round of orthogonal iteration.

        The moments move to the new bases, as if the old ones had been exact.
        """
        if not self.bases:
            return
        changes = list(self.bases)
        for axis, (basis, covariance) in enumerate(zip(self.bases, self.covariances)):
            if isinstance(basis, Tensor) and covariance is not None:
                renewed = torch.linalg.qr(torch.bmm(covariance, basis)).Q
                changes[axis] = torch.bmm(basis.mT, renewed)
                basis.copy_(renewed)
        squared_changes = [change.square() if isinstance(change, Tensor) else change for change in changes]
        self.mean.copy_(_rotate(self.mean, changes))
        self.square.copy_(_rotate(self.square, squared_changes))


def _stack_axis(states: list[dict[str, Any]], name: str, axis: int) -> Any:
    """Stack the matrices that the states have for one axis, and leave views in their place.

    An axis that is not rotated has no matrices. What stands in for them is returned as it is.
    """
    entries = [state[name][axis] for state in states]
    if not isinstance(entries[0], Tensor):
        return entries[0]
    stacked = torch.stack(entries)
    for state, matrix in zip(states, stacked.unbind()):
        state[name][axis] = matrix
    return stacked


def _rotate(rows: Tensor, bases: Sequence[Tensor | int], back: bool = False) -> Tensor:
    """Rotate each row into its weight's bases, or `back` out of them.

    Each product rotates the first axis and makes it the last, so that nothing need be copied in between.
    """
    count = rows.shape[0]
    for basis in bases:
        if isinstance(basis, Tensor):
            rows = torch.bmm(rows.reshape(count, basis.shape[1], -1).mT, basis.mT if back else basis)
        else:
            rows = rows.reshape(count, basis, -1).mT
    return rows.reshape(count, -1)
