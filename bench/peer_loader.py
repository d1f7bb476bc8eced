"""peer_loader.py FOLDER WORKERS DEVICE BATCH_SIZE: loader.lua's work, with each of torchvision's decoders."""

import json
import sys
import time
from typing import Any

import torch
from torchvision import datasets, io
from torchvision.transforms import v2


def decode_as_tensor(path: str) -> torch.Tensor:
    image: torch.Tensor = io.decode_image(path, mode="RGB")
    return image


def images_a_second(folder: str, workers: int, device: str, batch_size: int, decode: Any) -> float:
    """The best of two epochs after the first, with the worker processes kept between them."""
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(224, antialias=True),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder(folder, transform, loader=decode),
        batch_size=batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device != "cpu",
    )
    rates = []
    for _ in range(3):
        start, count = time.perf_counter(), 0
        for images, _labels in loader:
            count += len(images.to(device, non_blocking=True))
        if device != "cpu":
            torch.cuda.synchronize()
        rates.append(count / (time.perf_counter() - start))
    return max(rates[1:])


def main() -> None:
    folder, workers, device, batch_size = sys.argv[1], int(sys.argv[2]), sys.argv[3], int(sys.argv[4])
    for name, decode in {"pillow": datasets.folder.pil_loader, "tensor": decode_as_tensor}.items():
        rate = int(images_a_second(folder, workers, device, batch_size, decode))
        row = {"system": f"torchvision+{name}", "workers": workers, "device": device, "images_per_s": rate}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
