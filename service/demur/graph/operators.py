"""Families of ONNX operators that several edits treat alike."""

STANDARD_DOMAINS = frozenset({"", "ai.onnx"})
"""The two names of ONNX's own operator set."""

LINK_FUNCTIONS = frozenset({"Softmax", "LogSoftmax", "Sigmoid"})
"""Operators that turn logits into probabilities, or into their logarithms."""

AVERAGES = frozenset({"GlobalAveragePool", "AveragePool", "ReduceMean"})

RESHAPES = frozenset(
    {"Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"}
)
"""Operators that keep every value, and change at most the layout or the type."""

LINEAR_OPERATORS = frozenset({"Gemm", "MatMul", "Conv"})
