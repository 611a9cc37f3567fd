"""Trains a Kolmogorov-Arnold network of two layers on exp(sin(pi a) + b^2)."""

import torch

from pypace.torch import KANLinear


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = (2 * torch.rand(1200, 2) - 1).to(device)
    y = torch.exp(torch.sin(torch.pi * x[:, :1]) + x[:, 1:] ** 2)
    model = torch.nn.Sequential(KANLinear(2, 5), KANLinear(5, 1, domain=(-3, 3))).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for _ in range(500):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x[:1000]), y[:1000]).backward()
        optimizer.step()
    error = (model(x[1000:]) - y[1000:]).square().mean().sqrt().item()
    print(f"root mean square error on unseen points: {error:.4f}")
    assert error < 0.05


if __name__ == "__main__":
    main()
