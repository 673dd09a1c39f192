"""Deep pixels and odd EXIF."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from keras_ctx import data, recipes
from tests.helpers import images, toy_model


def save_16_bit_png(path, pixels):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, content):
        return (
            struct.pack(">I", len(content))
            + kind
            + content
            + struct.pack(">I", zlib.crc32(kind + content))
        )

    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    path.parent.mkdir(parents=True, exist_ok=True)
    parts = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))


def deep_folder(root, bits, channels):
    pixels = images(6, 8, 8, 3 if channels > 2 else 1).astype("uint16")
    for index, image in enumerate(pixels):
        opaque = np.full((8, 8, 1 - channels % 2), 0xFFFF)
        save_16_bit_png(root / f"{index % 2}/{index}.png", np.dstack([image << bits - 8, opaque]))
    return np.broadcast_to(pixels, (6, 8, 8, 3))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("bits", [10, 12])
def test_fewer_bits_in_sixteen_bit_files(tmp_path, bits, channels):
    expected = deep_folder(tmp_path, bits, channels)
    for read in (data.load, lambda folder: data.read_images(data.image_files(folder), 8)):
        with pytest.raises(ValueError, match=f"in doubt.*bit_depth={bits}"):
            read(tmp_path)
    with pytest.raises(ValueError, match="do not fit in `bit_depth=9`"):
        data.load(tmp_path, bit_depth=9)
    train = data.load(tmp_path, bit_depth=bits).train
    np.testing.assert_array_equal(train.image(0), expected[int(train.file(0)[-5])])


def test_the_depth_is_saved_with_the_model(tmp_path):
    expected, model = deep_folder(tmp_path / "scans", 12, 1), toy_model(classes=2)
    dataset = data.load(tmp_path / "scans", bit_depth=12)
    recipes.fit(model, dataset, recipes.get("fast", epochs=1), tmp_path / "run", verbose=0)
    Image.fromarray(expected[0].astype("uint8")).save(tmp_path / "same.png")
    files = [tmp_path / "scans/0/0.png", tmp_path / "same.png"]
    deep, plain = recipes.predict(tmp_path / "run/model.keras", files).values()
    assert deep == plain


def test_a_shallow_file_among_full_ones_is_in_doubt(tmp_path):
    deep_folder(tmp_path, 16, 1)
    assert data.load(tmp_path).bit_depth == 16
    save_16_bit_png(tmp_path / "0/odd.png", np.full((8, 8, 1), 4000))
    with pytest.raises(ValueError, match=r"odd\.png goes no higher than 4,000"):
        data.load(tmp_path)


def test_deep_arrays():
    x, y = images(6, 8, 8, 1).astype("uint16"), np.arange(6) % 2
    with pytest.raises(ValueError, match="pass their `bit_depth`"):
        data.load((x << 4, y))
    train = data.load((x << 4, y), bit_depth=12).train
    np.testing.assert_array_equal(train.image(0), x[train.rows[0]])


@pytest.mark.parametrize(
    ("tags", "is_turned"),
    [
        ([(0x112, 3, 1, b"\x06\0\0\0"), (0x11A, 2, 3, b"72\0\0")], True),  # a resolution as text
        ([(0x112, 4, 1, b"\x06\0\0\0"), (0x8769, 4, 1, b"\xff\xff\0\0")], True),  # a wild pointer
        ([(0x112, 2, 2, b"6\0\0\0")], True),
        ([(0x112, 1, 1, b"\x06\0\0\0")], True),
        ([(0x112, 2, 4, b"top\0")], False),
        ([(0x112, 3, 1, b"\x63\0\0\0")], False),
    ],
)
def test_odd_exif(tags, is_turned):
    table = b"".join(struct.pack("<HHI4s", *tag) for tag in tags)
    exif = b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(tags)) + table + bytes(4)
    picture, file = np.zeros((16, 16), "uint8"), io.BytesIO()
    picture[:8] = 255
    Image.fromarray(picture).save(file, "JPEG", exif=exif)
    expected = np.rot90(picture, -1) if is_turned else picture
    assert np.abs(data.read_images([file], 16, channels=1)[0, ..., 0] - expected).max() < 9
