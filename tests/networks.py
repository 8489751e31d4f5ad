"""Small networks for the tests."""

import numpy as np
import onnx.parser
import torch
from onnx import numpy_helper
from onnxruntime import quantization
from torch import nn

from examples import mnist


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


def trained_mlp(examples):
    torch.manual_seed(0)
    network = mlp()
    optimiser = torch.optim.Adam(network.parameters(), 3e-3)
    images, labels = mnist.tensors(examples)
    for _ in range(15):
        mnist.train_epoch(network, optimiser, images, labels, 64)
    return network


def graph(text, opset=17, **weights):
    """A model from ONNX's text syntax, with the given arrays as its weights."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> net {text}')
    for name, values in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
    return model


def mlp_graph(network):
    w1, b1, w2, b2 = (parameter.detach().numpy() for parameter in network.parameters())
    return graph(
        """(float[N, 1, 28, 28] x) => (float[N, M] y) {
            flat = Flatten(x)
            a = Gemm<transB = 1>(flat, w1, b1)
            h = Relu(a)
            y = Gemm<transB = 1>(h, w2, b2)
        }""",
        w1=w1,
        b1=b1,
        w2=w2,
        b2=b2,
    )


class Ranges(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.batches = [{"x": inputs}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


def quantised(model, form, inputs, folder, per_channel=False):
    """The model as onnxruntime's quantiser writes it: as "QDQ", "QOperator" or "dynamic"."""
    path = folder / "int8.onnx"
    if form == "dynamic":
        quantization.quantize_dynamic(
            model, path, weight_type=quantization.QuantType.QUInt8, per_channel=per_channel
        )
    else:
        quantization.quantize_static(
            model,
            path,
            Ranges(inputs),
            quant_format=quantization.QuantFormat[form],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=per_channel,
        )
    return onnx.load(path)
