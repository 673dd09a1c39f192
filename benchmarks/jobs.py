"""Whole jobs, from the user's call to its result, against the usual way to do each.

    python -m benchmarks.jobs finetune FOLDER [--images N] [--image-size N]
    python -m benchmarks.jobs predict FOLDER

FOLDER has `train/` and `test/`, each with a folder for each class. `finetune` needs timm.
"""

import argparse
import functools
import importlib
import importlib.util
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

if importlib.util.find_spec("triton"):  # it crashes if it loads after TensorFlow
    importlib.import_module("triton")

import keras
import numpy as np

from benchmarks.timing import heading, row
from keras_ctx import applications, data, recipes


def timed(job: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = job()
    return time.perf_counter() - start, result


def our_finetune(folder: Path, side: int) -> float:
    keras.utils.set_random_seed(0)
    dataset = data.load(folder, side)
    model = applications.ResNet18(input_shape=dataset.image_shape, classes=len(dataset.class_names))
    recipes.fit(model, dataset, verbose=0)
    return recipes.evaluate(model, dataset).metrics["top1"]


def timm_finetune(folder: Path, side: int) -> float:
    """The same epochs, batch and augmentation, with no validation between the epochs."""
    import timm
    import torch
    from torchvision import datasets, transforms

    def batches(split: str, *steps: Any, **options: Any) -> Any:
        scaling = transforms.Normalize(
            timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
        )
        transform = transforms.Compose([*steps, transforms.ToTensor(), scaling])
        return torch.utils.data.DataLoader(
            datasets.ImageFolder(folder / split, transform), 32, **options
        )

    def scores(x: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16):
            return model(x.contiguous(memory_format=torch.channels_last))

    torch.manual_seed(0)
    crop, flip = transforms.RandomResizedCrop(side, (0.6, 1)), transforms.RandomHorizontalFlip()
    train, epochs = (
        batches("train", crop, flip, shuffle=True, drop_last=True),
        recipes.get("finetune").epochs,
    )
    model = timm.create_model("resnet18.a1_in1k", True, num_classes=len(train.dataset.classes))
    model = model.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, epochs * len(train))
    for _ in range(epochs):
        for x, y in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores(x), y, label_smoothing=0.1).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        test = batches("test", transforms.Resize(side), transforms.CenterCrop(side))
        return float(torch.cat([scores(x).argmax(1) == y for x, y in test]).float().mean())


def finetune(options: argparse.Namespace) -> None:
    importlib.import_module("timm")  # neither side's time includes its imports
    files = data.image_files(options.folder / "train")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index in np.random.default_rng(0).permutation(len(files))[: options.images]:
            link = folder / Path(files[index]).relative_to(options.folder)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(Path(files[index]).resolve())
        for split in options.folder.iterdir():
            if split.is_dir() and split.name != "train":
                (folder / split.name).symlink_to(split.resolve())
        jobs = (
            functools.partial(f, folder, options.image_size) for f in (our_finetune, timm_finetune)
        )
        (ours, our_top1), (theirs, their_top1) = map(timed, jobs)
    heading("ResNet-18", "ours s", "timm s", "timm / ours", "our top-1", "timm's top-1")
    row(ours, theirs, theirs / ours, f"{our_top1:.1%}", f"{their_top1:.1%}")


def predict(options: argparse.Namespace) -> None:
    """Keras's networks have random weights, which take as long as any."""
    columns = "Keras s", "predict s", "Keras / predict", "Keras / evaluate", "top-1 as in float32"
    heading("Prediction", "network", "photos", *columns)
    for name in ("ResNet50", "MobileNet"):
        for folder in (options.folder / "test", options.folder / "train"):
            stock = getattr(keras.applications, name)(weights=None)
            theirs, _ = timed(
                lambda stock=stock, folder=folder: stock.predict(  # type: ignore[misc]
                    keras.utils.image_dataset_from_directory(
                        folder,
                        None,
                        image_size=(224, 224),
                        shuffle=False,
                        crop_to_aspect_ratio=True,
                        verbose=False,
                    ),
                    verbose=0,
                )
            )
            build = functools.partial(
                getattr(applications, name), weights=options.weights.get(name)
            )
            model, head = build(), build(classes=len(list(folder.iterdir())))
            ours, found = timed(functools.partial(recipes.predict, model, folder, 1))
            judging, _ = timed(functools.partial(recipes.evaluate, head, folder))
            exact = recipes.predict(model, folder, 1, precision="float32")
            same = np.mean([found[file][0][0] == exact[file][0][0] for file in found])
            row(name, len(found), theirs, ours, theirs / ours, theirs / judging, f"{same:.2%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["finetune", "predict"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=1000, help="how many to train on")
    parser.add_argument("--image-size", type=int, default=96, help="to train at")
    parser.set_defaults(weights={"ResNet50": "imagenet"})
    options = parser.parse_args()
    {"finetune": finetune, "predict": predict}[options.job](options)


if __name__ == "__main__":
    main()
