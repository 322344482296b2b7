"""Images and folders as users have them: read rightly, or refused by name."""

import io
import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image, ImageOps
from pyarrow import parquet

from dt_cnt import UserError
from dt_cnt.vision import datasets
from dt_cnt.vision.images import open_image
from tests.tasks import vision_settings
from tests.vision import writers
from tests.vision.writers import PHOTOS, encoded, flat, put

JPEG = encoded(flat(9))


def load(task="folder", **chosen):
    return datasets.load(vision_settings(task=task, **chosen))


@pytest.mark.parametrize(
    ("kind", "top", "cause"),
    [("f4", 1, "0.tif: Its pixels are floating"), ("i4", 255, "32-bit"), ("u2", 255, "all black")],
)
def test_pixels_on_an_unknown_scale_are_refused(kind, top, cause, refused):
    for name in ("a/0", "a/1", "b/0", "b/1"):
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((20, 20), top, kind)).save(f"d/{name}.tif")
    assert cause in refused("train-vision", "--task=folder", "--data=d", "--steps=1")


@pytest.mark.parametrize("form", ["JPEG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_pillows(orientation, form):
    exif, path = Image.Exif(), Path("photo")
    exif[0x0112] = orientation
    Image.fromarray(PHOTOS[0][:20]).save(path, form, exif=exif)
    assert open_image(path, 3).tobytes() == ImageOps.exif_transpose(Image.open(path)).tobytes()


def test_an_exif_tag_of_the_wrong_type_does_no_harm():
    # Orientation 6, and a resolution that is text where a fraction belongs.
    tags = struct.pack("<HHIHH", 0x0112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    Image.fromarray(PHOTOS[0][:20]).save("photo.jpg", exif=exif)
    assert open_image(Path("photo.jpg"), 3).size == (20, 32)


def test_any_failure_to_decode_names_the_file(monkeypatch):
    monkeypatch.setattr(Image.Image, "convert", lambda *_: {}["odd"])
    with pytest.raises(UserError, match=r"photo\.jpg"):
        open_image(put(Path("photo.jpg"), JPEG), 3)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["ILSVRC2012_img_train.tar"], "ILSVRC2012_img_train.tar: still packed"),
        (["train/n01440764.tar", "val/a.JPEG"], "n01440764.tar is still packed"),
        (["train/n1/a.JPEG", "train/n2/a.JPEG", "val/a.JPEG"], "LOC_val_solution.csv"),
    ],
)
def test_imagenet_that_is_not_ready_says_what_to_do(files, cause, refused):
    for name in files:
        put(Path("d", name), JPEG)
    assert cause in refused("train-vision", "--task=imagenet", "--data=d")


@pytest.mark.parametrize(
    "labels",
    [
        b"ImageId,PredictionString\nv1,n2 1 2 3 4 \nv2,n1 1 2 3 4\n",
        b'\xef\xbb\xbfPredictionString;ImageId\r\n"n2 1 2 3 4";v1\r\n;\r\nn1 1 2 3 4;v2',
    ],
    ids=["as published", "from a spreadsheet"],
)
def test_kaggles_imagenet(labels):
    for name in ("train/n1/a", "train/n2/a", "val/v1", "val/v2", "test/t"):
        put(Path(f"d/ILSVRC/Data/CLS-LOC/{name}.JPEG"), JPEG)
        put(Path(f"d/ILSVRC/Annotations/CLS-LOC/{name}.xml"), b"<annotation/>")
    put(Path("d/LOC_val_solution.csv"), labels)
    _, test, classes, held_out = load("imagenet", data="d")
    labels = {Path(p).stem: classes[n] for p, n in zip(test.paths, test.labels, strict=True)}
    assert (labels, held_out) == ({"v1": "n2", "v2": "n1"}, False)


def test_tiny_imagenet_as_parquet(refused):
    def shard(name, shades):
        files = []
        for shade in shades:
            Image.new("L", (64, 64), shade).save(file := io.BytesIO(), "PNG")
            files.append({"bytes": file.getvalue(), "path": None})
        Path("d/data").mkdir(parents=True, exist_ok=True)
        parquet.write_table(pa.table({"image": files, "label": shades}), f"d/data/{name}.parquet")

    shard("train-00000-of-00002-1a", [3, 199])
    shard("valid-00000-of-00001-2b", [7])
    assert "one of 2 shards" in refused("train-vision", "--task=tiny-imagenet", "--data=d")
    shard("train-00001-of-00002-1a", [50])
    train, test, classes, _ = load("tiny-imagenet", data="d")
    assert train.images[:, 2, 0, 0].tolist() == train.labels.tolist() == [3, 199, 50]
    assert (test.images.shape, len(classes)) == ((1, 3, 64, 64), 200)


@pytest.mark.parametrize("splits", [[""], ["train", "val"]])
def test_a_class_may_be_called_train(splits):
    for split in splits:
        for name in ("bus", "car", "train"):
            put(Path("d", split, name, "a.jpg"), JPEG)
    assert load(data="d")[2] == ("bus", "car", "train")


def test_unsorted_train_and_test_folders_are_not_taken_for_classes(refused):
    for split in ("train", "test"):
        put(Path("d", split, "a.jpg"), JPEG)
    assert "no class folders" in refused("train-vision", "--task=folder", "--data=d")


def test_label_noise_changes_that_share_of_the_training_labels_alone():
    common = {"data.train_images": 100, "data.test_images": 4}
    clean, noisy = (load("sort-of-clevr", **common, **{"data.label_noise": x}) for x in (0, 0.4))
    steps = (noisy[0].labels - clean[0].labels) % 10
    assert (steps != 0).sum() == 0.4 * 3000
    assert torch.bincount(steps)[1:].tolist() == pytest.approx([1200 / 9] * 9, abs=40)
    assert torch.equal(clean[1].labels, noisy[1].labels)
    clean, flipped = (load("shapes", **common, **{"data.label_noise": x}) for x in (0, 1))
    assert torch.equal(flipped[0].labels, 1 - clean[0].labels)


def test_less_data_is_a_subset_that_spares_the_holdout(refused):
    common = {"data": writers.cifar_binary(Path(), 10), "data.holdout": 0.2}
    small, large = (load("cifar10", **common, **{"data.train_images": n}) for n in (4, 8))
    few, many, held = ({x.numpy().tobytes() for x in s.images} for s in (small[0], *large[:2]))
    assert (len(few), few < many, many & held) == (4, True, set())
    assert torch.equal(small[1].images, large[1].images)
    with pytest.raises(UserError, match="only 8 images"):
        load("cifar10", **common, **{"data.train_images": 9})
