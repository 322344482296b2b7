"""Plain writers of each image data set's layout. They share no code with the readers."""

import gzip
import io
import json
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

TINY = {
    "allow_unused": True,  # these settings shrink every kind of model
    "steps": 3,
    "batch_size": 4,
    "channels": 2,
    "cnt.width": 4,
    "model.width": 8,
    "model.hidden": 8,
    "model.layers": 1,
}
RNG = np.random.default_rng(0)
PHOTOS = RNG.integers(256, size=(12, 32, 32, 3), dtype=np.uint8)  # 10 to train on, 2 to test
DIGITS = RNG.integers(256, size=(12, 28, 28), dtype=np.uint8)
LABELS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 8, 7]


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def python2_pickle(content):
    """Write a dictionary with the opcodes that Python 2 and its numpy used for CIFAR."""

    def dump(value):
        if isinstance(value, str | bytes):
            data = value.encode() if isinstance(value, str) else value
            return b"T" + struct.pack("<I", len(data)) + data
        if isinstance(value, int):
            return b"J" + struct.pack("<i", value)
        if isinstance(value, list):
            return b"](" + b"".join(map(dump, value)) + b"e"
        dtype = b"cnumpy\ndtype\n" + dump("u1") + b"K\0K\1\x87R(K\3" + dump("|") + b"NNN"
        dtype += dump(-1) + dump(-1) + b"K\0tb"
        empty = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85U\1b\x87R"
        shape = b"".join(map(dump, value.shape)) + b"\x86"
        return empty + b"(K\1" + shape + dtype + b"\x89" + dump(value.tobytes()) + b"tb"

    return b"\x80\2}(" + b"".join(dump(k) + dump(v) for k, v in content.items()) + b"u."


def class_names(classes):
    return [f"class{number}" for number in range(classes)]


def _cifar_parts(classes):
    if classes == 100:
        return {"train": slice(10), "test": slice(10, 12)}
    return {f"data_batch_{i + 1}": slice(2 * i, 2 * i + 2) for i in range(5)} | {
        "test_batch": slice(10, 12)
    }


def _planes(rows):
    return np.stack([np.concatenate([p[..., c].ravel() for c in range(3)]) for p in PHOTOS[rows]])


def cifar_pickles(root, classes, dumps=python2_pickle):
    folder = root / ("cifar-10-batches-py" if classes == 10 else "cifar-100-python")
    prefix, meta = ("", "batches.meta") if classes == 10 else ("fine_", "meta")
    for name, rows in _cifar_parts(classes).items():
        content = {"coarse_labels": [0] * len(LABELS[rows]), f"{prefix}labels": LABELS[rows]}
        put(folder / name, dumps(content | {"data": _planes(rows), "batch_label": "caf\xe9"}))
    put(folder / meta, dumps({f"{prefix}label_names": class_names(classes)}))
    return folder


def cifar_binary(root, classes):
    folder = root / ("cifar-10-batches-bin" if classes == 10 else "cifar-100-binary")
    for name, rows in _cifar_parts(classes).items():
        coarse = [0] * (classes == 100)
        pairs = zip(LABELS[rows], _planes(rows), strict=True)
        put(folder / f"{name}.bin", b"".join(bytes([*coarse, y]) + x.tobytes() for y, x in pairs))
    names = "batches.meta.txt" if classes == 10 else "fine_label_names.txt"
    put(folder / names, "\r\n".join([*class_names(classes), "", ""]).encode())
    return folder


def cifar_archive(root, classes, write=cifar_pickles):
    folder, path = write(Path("unpacked"), classes), root / f"cifar-{classes}-python.tar.gz"
    root.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz") as archive:
        archive.add(folder, folder.name)
    return path


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def cifar_parquet(root, classes):
    folder, label = root / f"cifar{classes}/plain_text", "label" if classes == 10 else "fine_label"
    folder.mkdir(parents=True)
    about = {"info": {"features": {label: {"names": class_names(classes)}}}}
    for name, rows in (("train", slice(10)), ("test", slice(10, 12))):
        cells = [{"bytes": encoded(Image.fromarray(p)), "path": None} for p in PHOTOS[rows]]
        columns = {"img": cells, label: LABELS[rows]}
        table = pa.table(columns, metadata={"huggingface": json.dumps(about)})
        parquet.write_table(table, folder / f"{name}-00000-of-00001.parquet")
    return folder


def cifar_images(root, classes):
    """Class k has photograph k % 10 to train on, and 10 + k % 2 to test on."""
    folder = root / f"pictures-{classes}"
    for k in range(classes):
        for split, photo in ("train", PHOTOS[k % 10]), ("test", PHOTOS[10 + k % 2]):
            put(folder / split / f"class {k:02}" / "0.png", encoded(Image.fromarray(photo)))
    return folder


CIFAR_FORMS = {
    "python 2 pickles": cifar_pickles,
    "pickled again": lambda *given: cifar_pickles(*given, lambda x: pickle.dumps(x, 2)),
    "pickled again, protocol 5": lambda *given: cifar_pickles(*given, lambda x: pickle.dumps(x, 5)),
    "binary": cifar_binary,
    "archive": cifar_archive,
    "binary archive": lambda *given: cifar_archive(*given, cifar_binary),
    "parquet": cifar_parquet,
}


def fashion(folder, zipped=True):
    for prefix, rows in (("train", slice(10)), ("t10k", slice(10, 12))):
        count = len(LABELS[rows])
        files = {
            "images-idx3": struct.pack(">4I", 2051, count, 28, 28) + DIGITS[rows].tobytes(),
            "labels-idx1": struct.pack(">2I", 2049, count) + bytes(LABELS[rows]),
        }
        for name, data in files.items():
            path = folder / f"{prefix}-{name}-ubyte{'.gz' * zipped}"
            put(path, gzip.compress(data) if zipped else data)
    return folder


def flat(shade, mode="RGB", size=(40, 30)):
    return Image.new("L", size, shade).convert(mode)


def image_folders(root, splits=("train", "val")):
    """Two classes, dark and light, saved in the ways that real collections have them."""
    for split in splits:
        for name, shade in (("light", 200), ("dark", 50)):
            folder = root / split / name
            put(folder / "a.jpg", encoded(flat(shade), "JPEG"))
            put(folder / "grey.JPEG", encoded(flat(shade, "L"), "JPEG"))
            put(folder / "cmyk.JPG", encoded(flat(shade, "CMYK"), "JPEG"))
            put(folder / "really a png.JPEG", encoded(flat(shade, "RGBA")))
            put(folder / "more/palette.gif", encoded(flat(shade, "L").convert("P"), "GIF"))
            put(folder / "deep.png", encoded(Image.new("I;16", (9, 50), shade * 257)))
            for stray in (".DS_Store", "._a.jpg", "Thumbs.db", "../.DS_Store"):
                put(folder / stray, b"\0\0\0\1")
            (root / split / ".ipynb_checkpoints").mkdir(exist_ok=True)
    return root


def tiny_imagenet(root, val="annotated"):
    root, lines = root / "tiny-imagenet-200", []
    for number, (wnid, shade) in enumerate((("n02", 200), ("n01", 50))):
        for i, mode in enumerate(("RGB", "L")):
            jpeg = encoded(flat(shade, mode, (64, 64)), "JPEG")
            put(root / f"train/{wnid}/images/{wnid}_{i}.JPEG", jpeg)
        put(root / f"train/{wnid}/{wnid}_boxes.txt", b"")
        where = {"annotated": "images", "sorted": wnid, "sorted in place": f"images/{wnid}"}[val]
        put(root / f"val/{where}/val_{number}.JPEG", jpeg)
        put(root / f"test/images/test_{number}.JPEG", jpeg)
        lines.append(f"val_{number}.JPEG\t{wnid}\t0\t0\t63\t63\r\n")
    put(root / "val/val_annotations.txt", "".join(lines).encode("utf-8-sig"))
    (root / "val/images").mkdir(exist_ok=True)
    return root
