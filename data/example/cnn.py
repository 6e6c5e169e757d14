"""The example's classifier: a small CNN for 28 x 28 greyscale images."""

import torch
from torch import nn


class SmallCNN(nn.Module):
    """Two convolutions and two linear layers, with 105,866 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Conv2d(16, 32, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU())
        self.head = nn.Linear(64, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Map images of shape (n, 1, 28, 28), with pixels in [0, 1], to logits."""
        logits: torch.Tensor = self.head(self.hidden(self.convolutions(images)))
        return logits
