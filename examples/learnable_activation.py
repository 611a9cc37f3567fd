"""Trains a small network whose activation starts as GELU and is learned with the weights."""

import torch

from pypace.torch import Spline


def train(activation: torch.nn.Module, steps: int = 600) -> float:
    """The mean squared error that a narrow network reaches on a wavy function."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = (4 * torch.rand(512, 2) - 2).to(device)
    y = torch.sin(2 * x[:, :1] + x[:, 1:]) + torch.cos(x[:, :1] - 2 * x[:, 1:])
    model = torch.nn.Sequential(torch.nn.Linear(2, 6), activation, torch.nn.Linear(6, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
    return loss.item()


def main() -> None:
    learned = Spline("gelu", channels=6)
    fixed_loss, learned_loss = train(torch.nn.GELU()), train(learned)
    print(f"loss with GELU: {fixed_loss:.4f}; with learned activations: {learned_loss:.4f}")
    assert learned_loss < fixed_loss
    print("the learned functions:", learned.to_table())


if __name__ == "__main__":
    main()
