"""The mathematics: tensors in, tensors out, on whichever device they are on.

Shapes: B images, M classes, K samples, and D features, counting a last one that is always 1.
Equation numbers are those of Malmström et al. (2022).
"""
