"""Reading a model's graph, copying it, and inserting blocks into it."""

from keras_ctx.surgery.insertion import find_sites, insert_blocks

__all__ = ["find_sites", "insert_blocks"]
