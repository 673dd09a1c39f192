import numpy as np
import pytest
from PIL import Image

from keras_ctx import recipes
from tests.helpers import predict, toy_arrays, toy_model


def test_a_folder_of_uneven_batches_runs_at_one_size(tmp_path, monkeypatch):
    x, model, sizes = toy_arrays(count=134)[0], toy_model(), set()
    for number, image in enumerate(x):
        Image.fromarray(image).save(tmp_path / f"{number:03}.png")
    run = model.predict_on_batch
    monkeypatch.setattr(model, "predict_on_batch", lambda b: sizes.add(len(b)) or run(b))

    results = recipes.predict(model, tmp_path, top=1)

    scores = predict(model, x.astype("float32"))
    assert sizes == {67}
    assert list(results) == [str(path) for path in sorted(tmp_path.iterdir())]
    names, probabilities = zip(*(best[0] for best in results.values()), strict=True)
    assert list(names) == np.argmax(scores, axis=1).astype(str).tolist()
    assert probabilities == pytest.approx(scores.max(axis=1), abs=1e-5)
