import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset


def load() -> TensorDataset:
    """1,797 handwritten digits, each (1, 8, 8) with values in [0, 1]."""
    digits = load_digits()
    return TensorDataset(torch.tensor(digits.images[:, None] / 16, dtype=torch.float32), torch.tensor(digits.target))


class ConvNet(nn.Module):
    def __init__(self, n_in: tuple[int, int, int], n_out: int, channels: int = 16) -> None:
        super().__init__()
        colours, height, width = n_in
        self.features = nn.Sequential(nn.Conv2d(colours, channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2))
        self.out = nn.Linear(channels * (height // 2) * (width // 2), n_out)

    def forward(self, images: Tensor) -> Tensor:
        return self.out(self.features(images).flatten(1))
