"""The Laplace approximation over the last layers, after Malmström et al. (2022)."""
