"""The mathematics: tensors in, tensors out, on whichever device they are on.

Shapes are written with B for images, M for classes, K for samples, and D for features, counting a
last one that is always 1. Equation numbers are those of Malmström et al. (2022).
"""
