"""From a data set to a trained and measured model, on `model.fit`."""

from keras_ctx.recipes._compare import compare
from keras_ctx.recipes._evaluate import evaluate
from keras_ctx.recipes._fit import fit
from keras_ctx.recipes._optimizers import SGD, Muon, Schedule
from keras_ctx.recipes._predict import predict
from keras_ctx.recipes._recipe import RECIPES, Recipe, get
from keras_ctx.recipes._report import Report, Result

__all__ = [
    "RECIPES",
    "SGD",
    "Muon",
    "Recipe",
    "Report",
    "Result",
    "Schedule",
    "compare",
    "evaluate",
    "fit",
    "get",
    "predict",
]
