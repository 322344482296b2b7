"""Ridge regression, which falls back on cross-validation where a light penalty overfits."""

import torch
from torch import Tensor

RIDGE = 4e-3  # for inputs with a variance of 1
STRONGER_RIDGES = 0.04, 0.4, 4.0, 40.0, 4e4
FOLDS, CHECKED_ROWS = 5, 2000
OVERFIT = 2.0  # the ratio of held-out to training squared error that counts as overfitting


def _solved(x: Tensor, y: Tensor, ridge: float) -> Tensor:
    """Return the weights (D, O), from the smaller of the two Gram matrices."""
    rows, columns = x.shape
    penalty = ridge * rows * torch.eye(min(rows, columns), device=x.device)
    if columns <= rows:
        return torch.linalg.solve(x.T @ x + penalty, x.T @ y)
    return x.T @ torch.linalg.solve(x @ x.T + penalty, y)


def _held_out_errors(x: Tensor, y: Tensor, ridge: float) -> Tensor:
    """Return each output's mean squared error. Folds are contiguous: near rows are alike."""
    folds, total = torch.arange(len(x), device=x.device) * FOLDS // len(x), y.new_zeros(y.shape[1])
    for held in (folds == fold for fold in range(FOLDS)):
        x_mean, y_mean = x[~held].mean(0), y[~held].mean(0)
        weights = _solved(x[~held] - x_mean, y[~held] - y_mean, ridge)
        total += ((x[held] - x_mean) @ weights + y_mean - y[held]).square().sum(0)
    return total / len(x)


def fit(x: Tensor, y: Tensor, part_sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Return weights (D, O) for centred x (N, D) and y (N, O), and the error (O,) to expect.

    `part_sizes` (D,) has the size of the part of the observation that each input comes from. If the
    plain fit overfits, cross-validation picks the ridge, and which of the largest parts to drop.
    """
    some = slice(None, None, -(-len(x) // CHECKED_ROWS))

    def errors(rows: slice, weights: Tensor) -> Tensor:
        return (y[rows] - x[rows] @ weights).square().mean(0)

    trained = errors(some, _solved(x[some], y[some], RIDGE)).mean()
    if (
        len(x) < FOLDS
        or not x.numel()
        or _held_out_errors(x[some], y[some], RIDGE).mean() <= OVERFIT * trained
    ):
        weights = _solved(x, y, RIDGE)
        return weights, errors(slice(None), weights).sqrt()
    candidates = [
        (_held_out_errors(x[some][:, part_sizes <= size], y[some], ridge), size, ridge)
        for size in part_sizes.unique()
        for ridge in (RIDGE, *STRONGER_RIDGES)
    ]
    held_out, size, ridge = min(candidates, key=lambda candidate: candidate[0].mean().item())
    weights = x.new_zeros(x.shape[1], y.shape[1])
    weights[part_sizes <= size] = _solved(x[:, part_sizes <= size], y, ridge)
    return weights, held_out.sqrt()
