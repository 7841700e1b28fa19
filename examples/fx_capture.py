"""Every node's tensors in a torch.fx graph, with the residual add that module hooks miss.

python examples/fx_capture.py
"""

import torch
from torch import nn

import calibwb


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.conv(x) + x)


for name, node in calibwb.capture(torch.fx.symbolic_trace(Residual()), torch.randn(1, 4, 8, 8)).items():
    print(f"{name:8} {node.op:12} {[x.shape for x in node.inputs]} -> {[x.shape for x in node.outputs]}")
