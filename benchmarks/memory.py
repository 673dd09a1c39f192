"""Does memory grow with the data? Loads, trains on and evaluates copies of one labelled photo.

python -m benchmarks.memory [COUNT ...]
"""

import argparse
import json
import multiprocessing
import resource
import tempfile
from pathlib import Path

import keras
import numpy as np
from PIL import Image

from benchmarks.timing import heading, row
from keras_ctx import data, recipes
from tests.helpers import images, toy_detector


def peak_megabytes(task: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for part in ("images", "masks"):
            (root / part).mkdir()
        photo, mask = images(240, 320, 3).astype("uint8") // 64, np.eye(240, 320, dtype="uint8")
        for index in range(count):
            photo[:8, :16] = np.resize(divmod(index, 256), (8, 16, 3))  # so that no two are alike
            Image.fromarray(photo).save(root / f"images/{index}.bmp")
            Image.fromarray(mask).save(root / f"masks/{index}.png")
        if task == "detection":
            content = {
                "images": [{"id": i, "file_name": f"{i}.bmp"} for i in range(count)],
                "annotations": [
                    {"image_id": i, "category_id": i % 2, "bbox": [9, 9, 99, 99]}
                    for i in range(count)
                ],
                "categories": [{"id": 0, "name": "a"}, {"id": 1, "name": "b"}],
            }
            (root / "images/boxes.json").write_text(json.dumps(content))
            dataset, model = data.load(root / "images/boxes.json", 48), toy_detector()
        else:
            dataset = data.load(root, (120, 160))
            model = keras.Sequential([keras.Input(dataset.image_shape), keras.layers.Conv2D(2, 1)])
        recipes.fit(model, dataset, recipes.get("dense_from_scratch", epochs=1), verbose=0)
        recipes.evaluate(model, dataset)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("counts", nargs="*", type=int, default=[500, 5000])
    counts = parser.parse_args().counts
    heading("Peak resident memory, MB", "task", *map(str, counts))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for task in ("segmentation", "detection"):
            row(task, *(pool.apply(peak_megabytes, (task, count)) for count in counts))


if __name__ == "__main__":
    main()
