"""ADF with MC dropout as a loop in eager PyTorch, on an unchanged `nn.Module`."""

import math
from dataclasses import dataclass
from functools import cache, reduce

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True, eq=False)
class Gaussian:
    mean: Tensor
    variance: Tensor


def maximum(a: Gaussian, b: Gaussian) -> Gaussian:
    both = a.variance + b.variance
    above, lift, loss = _crossing(a.mean - b.mean, both)
    variance = torch.lerp(b.variance, a.variance, above).sub_(both * loss).relu_()
    return Gaussian(torch.maximum(a.mean, b.mean).add_(lift), variance)


def _crossing(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    std = (variance + 1e-24).sqrt_()
    z = (mean / std).clamp_(-6, 6)
    above = (z * 0.5**0.5).erf_().mul_(0.5).add_(0.5)
    rectified = z.square().mul_(-0.5).sub_(math.log(2 * math.pi) / 2).exp_().addcmul_(z, above)
    return above, (rectified - z.relu()).mul_(std), (rectified - z).mul_(rectified)


@cache
def _squared(layer: nn.Module) -> Tensor:
    if isinstance(layer, nn.BatchNorm2d):
        return (layer.weight.square() / (layer.running_var + layer.eps))[:, None, None]
    return layer.weight.square()


def through(layer: nn.Module, x: Gaussian) -> Gaussian:
    match layer:
        case nn.Conv2d():
            return Gaussian(layer(x.mean), layer._conv_forward(x.variance, _squared(layer), None))
        case nn.Linear():
            return Gaussian(layer(x.mean), functional.linear(x.variance, _squared(layer)))
        case nn.BatchNorm2d():
            return Gaussian(layer(x.mean), x.variance * _squared(layer))
        case nn.ReLU():
            above, lift, loss = _crossing(x.mean, x.variance)
            return Gaussian(lift.add_(x.mean.relu()), above.sub_(loss).relu_().mul_(x.variance))
        case nn.AdaptiveAvgPool2d():
            return Gaussian(layer(x.mean), layer(x.variance) / x.variance[0, 0].numel())
        case nn.MaxPool2d(kernel_size=size, stride=stride, padding=padding):
            mean = functional.pad(x.mean, [padding] * 4, value=-1e30)
            x = Gaussian(mean, functional.pad(x.variance, [padding] * 4))
            for axis in (2, 3):
                windows = (
                    part.unfold(axis, size, stride).unbind(-1) for part in (x.mean, x.variance)
                )
                x = reduce(maximum, map(Gaussian, *windows))
            return x
        case nn.Flatten() | nn.Dropout() | nn.Identity():
            return Gaussian(layer(x.mean), layer(x.variance))
    raise NotImplementedError(layer)


class Loop:
    """`layers` and `masks` are those of a bundle's dropout."""

    def __init__(self, network: nn.Module, layers: int, masks: Tensor) -> None:
        traced = torch.fx.symbolic_trace(network)
        self._nodes, self._masks = list(traced.graph.nodes), masks
        self._modules = dict(traced.named_modules())
        weighted = [n for n in self._nodes if isinstance(self._module(n), nn.Conv2d | nn.Linear)]
        sites = list(dict.fromkeys(node.args[0] for node in weighted))[-layers:]
        self._dropping = [node for node in weighted if node.args[0] in sites]
        self._tail: set[torch.fx.Node] = set()
        for node in self._nodes:
            if node in self._dropping or self._tail.intersection(node.all_input_nodes):
                self._tail.add(node)

    @torch.inference_mode()
    def run(self, image: Gaussian, trunk_once: bool) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the data variance and the model variance."""
        values, results = {self._nodes[0]: image}, []
        for mask in self._masks:
            masked: dict[torch.fx.Node, Gaussian] = {}
            for node in self._nodes[1:]:
                if node in self._tail or not (trunk_once and results):
                    inputs = [values[source] for source in node.all_input_nodes]
                    if node in self._dropping:
                        if node.args[0] not in masked:
                            x, width = inputs[0], inputs[0].mean.shape[1]
                            own = mask[:width].view(-1, *[1] * (x.mean.dim() - 2))
                            mask = mask[width:]
                            masked[node.args[0]] = Gaussian(x.mean * own, x.variance * own.square())
                        inputs = [masked[node.args[0]]]
                    values[node] = self._step(node, *inputs)
            results.append(values[self._nodes[-1]])
        means = torch.cat([result.mean for result in results])
        data = torch.cat([result.variance for result in results]).mean(0)
        return means.mean(0), data, means.var(0, correction=0)

    def _module(self, node: torch.fx.Node) -> nn.Module | None:
        return self._modules[node.target] if node.op == "call_module" else None

    def _step(self, node: torch.fx.Node, x: Gaussian, other: Gaussian | None = None) -> Gaussian:
        if other:
            return Gaussian(x.mean + other.mean, x.variance + other.variance)
        return x if node.op == "output" else through(self._module(node), x)
