"""Fold one more image into a covariance without inverting it again (Theorem IV.1)."""

import torch
from torch import Tensor


def update_covariance(covariance: Tensor, rows: Tensor) -> Tensor:
    """Return (P⁻¹ + UᵀU)⁻¹, by eq. 18.

    Start from P = I / α, and use float64, since rounding adds up.

    Args:
        covariance: P, [..., n, n].
        rows: U of eq. 19, [..., M, n]. Row m is √(pₘ(1 − pₘ)) times the gradient of logit m.
    """
    cross_covariance = covariance @ rows.mT
    identity = torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
    # The paper misprints this term, which is I + U P Uᵀ.
    innovation_covariance = identity + rows @ cross_covariance
    gain: Tensor = torch.linalg.solve(innovation_covariance, cross_covariance.mT)
    return covariance - cross_covariance @ gain
