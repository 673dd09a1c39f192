"""The arguments. The library checks the names, which cannot be imported without Keras."""

import argparse

_MODELS = (
    "resnet18, resnet34, resnet50, resnet101, resnet20, resnet56, resnet110, wide_resnet, "
    "mobilenet, xception or squeezenet. For masks and boxes, one of the first four is the backbone"
)
_BLOCKS = "mscam_wide, c3, mscam, mssam, context_aware, se or cbam"
_TASKS = "classification, multilabel, segmentation or detection"
_DATA = "a folder of classes, of masks or of boxes, a .csv, .json or .npz file, or a TFDS name"


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        "keras-ctx",
        description="Train, measure and ship context-aware CNNs.",
        epilog="TF_CPP_MIN_LOG_LEVEL=0 shows TensorFlow's own logging.",
    )
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    own = command("train", "Train a model and evaluate it. The same command resumes the run.")
    _training(own, "runs/train")
    own.add_argument("--context", help=f"none, {_BLOCKS} (default: chosen for the task)")
    own.add_argument("--seed", type=int, default=0)

    own = command("evaluate", "Measure a trained model on labelled images.")
    _trained(own)
    own.add_argument("data", help=_DATA)
    _results(own, "write the figures to a .json or .csv file, or a plot to a .png")

    own = command("predict", "Give the classes, masks or boxes of images.")
    _trained(own)
    own.add_argument("images", nargs="+", help="image files, or folders of them")
    own.add_argument("--top", type=int, default=3, help="classes to list (default: %(default)s)")
    own.add_argument("--draw", metavar="FOLDER", help="draw the masks or boxes there")
    _results(own, "write a .csv or .json file, in place of printing")

    own = command("compare", "Train with and without blocks, and say which differences are real.")
    _training(own, "runs/compare")
    blocks = ["c3", "mscam", "se", "cbam"]
    own.add_argument("--blocks", nargs="+", default=blocks, help=f"any of {_BLOCKS}")
    own.add_argument("--seeds", type=int, default=3, help="how many (default: %(default)s)")

    own = command("export", "Write a model for ONNX, LiteRT or TensorFlow Serving, and check it.")
    own.add_argument("model", help="a .keras file")
    own.add_argument("file", help="a .onnx or .tflite file, or a folder for a SavedModel")
    own.add_argument("--quantize", choices=["int8"], help="needs --data")
    own.add_argument("--data", help="images to calibrate and check on, labelled or not")
    own.add_argument("--overwrite", action="store_true", help="replace an existing file")
    return top


def _training(own: argparse.ArgumentParser, output: str) -> None:
    add = own.add_argument
    add("--data", default="sample", help=f"{_DATA} (default: a sample of Fashion-MNIST)")
    add("--output", default=output, help="the run's folder (default: %(default)s)")
    add("--model", help=f"{_MODELS} (default: chosen for the data)")
    add("--weights", help="imagenet, cifar100, none or a file (default: imagenet, where it suits)")
    add("--recipe", help="such as finetune, fast, segment or detect (default: the task's)")
    add("--epochs", type=int)
    add("--batch-size", type=int)
    add("--learning-rate", type=float)
    add("--precision", help="float32, mixed_bfloat16 or mixed_float16 (default: the fastest)")
    add("--balanced", action="store_true", help="weigh every class alike, however rare")
    add("--skip-unreadable", action="store_true", help="leave out damaged images")
    _images(own, "default: the images' own, or 224")


def _trained(own: argparse.ArgumentParser) -> None:
    add = own.add_argument
    add("model", help="a .keras file. One that `train` saved needs no option below")
    add("--outputs", help="logits, softmax or sigmoid, if the model's graph cannot say")
    add("--input-range", nargs=2, type=float, metavar=("BLACK", "WHITE"), help="default: 0 255")
    add("--precision", choices=["float32"], help="never screen a large job in bfloat16")
    _images(own, "needed only if the model takes any size")


def _images(own: argparse.ArgumentParser, size: str) -> None:
    own.add_argument("--image-size", type=_size, help=f"a side, or HEIGHTxWIDTH ({size})")
    own.add_argument("--task", help=f"{_TASKS} (default: read from the data or the model)")
    own.add_argument("--bit-depth", type=int, help="the bits in use in 16-bit images")


def _results(own: argparse.ArgumentParser, summary: str) -> None:
    own.add_argument("--output", metavar="FILE", help=summary)
    own.add_argument("--overwrite", action="store_true", help="replace existing files")


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    if not (height.isdigit() and (width or height).isdigit()):
        raise argparse.ArgumentTypeError(f"expected a size such as 224 or 240x320, not {text!r}")
    return int(height), int(width or height)
