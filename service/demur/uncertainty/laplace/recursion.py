"""Theorem IV.1: fold one more image into a covariance without inverting it again."""

import torch
from torch import Tensor


def update_covariance(covariance: Tensor, rows: Tensor) -> Tensor:
    """Eq. 18: (P⁻¹ + UᵀU)⁻¹, for P [..., n, n] and the rows U [..., M, n] of eq. 19.

    Row m of U is √(pₘ(1 − pₘ)) times the gradient of logit m. Start from P = I / α, and use
    float64: rounding adds up. The paper misprints the inverted term, which is I + U P Uᵀ.
    """
    gain = covariance @ rows.mT
    identity = torch.eye(rows.shape[-2], dtype=rows.dtype, device=rows.device)
    correction: Tensor = gain @ torch.linalg.solve(identity + rows @ gain, gain.mT)
    return covariance - correction
