"""Every form of every data set gives back what was written, and trains."""

import gzip
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dt_cnt.vision import datasets, presets, settings
from dt_cnt.vision.formats import fashion
from dt_cnt.vision.images import open_image
from tests.helpers import as_flags
from tests.vision import writers
from tests.vision.writers import CIFAR_FORMS, DIGITS, LABELS, PHOTOS, TINY, put

TRAIN = "train-vision", "--cnt", *as_flags(TINY)
DATA = Path("data")


def read(task, path=None):
    """Return all images and labels, training ones first, and the classes."""
    chosen = presets.resolve([settings.VisionSettings.normalise({"task": task, "data": path})])
    *splits, classes, _ = datasets.load(chosen)
    batches = [next(split.batches([(torch.arange(len(split)), None)])) for split in splits]
    images, labels = (torch.cat([batch[i] for batch in batches]) for i in (0, 1))
    return images.permute(0, 2, 3, 1).numpy(), labels.tolist(), classes


def test_the_fixtures_python_2_pickle_is_one_that_numpy_reads():
    array = PHOTOS.reshape(12, -1)
    loaded = pickle.loads(writers.python2_pickle({"data": array}), encoding="bytes")
    np.testing.assert_array_equal(loaded[b"data"], array)


@pytest.mark.parametrize("classes", [10, 100])
@pytest.mark.parametrize("form", CIFAR_FORMS)
def test_cifar(form, classes, cli):
    path = CIFAR_FORMS[form](DATA, classes)
    CIFAR_FORMS[form](DATA, 110 - classes)  # the other CIFAR lies beside it
    for given in (None, path):
        images, labels, names = read(f"cifar{classes}", given)
        np.testing.assert_array_equal(images, PHOTOS)
        assert (labels, list(names)) == (LABELS, writers.class_names(classes))
    assert cli(*TRAIN, f"--task=cifar{classes}")[0] == 0


def test_cifar_as_folders_of_images_keeps_its_size_and_is_told_by_its_classes(refused):
    paths = {classes: writers.cifar_images(DATA, classes) for classes in (10, 100)}
    for classes, given in (10, None), (100, None), (10, paths[10]):
        images, labels, names = read(f"cifar{classes}", given)
        np.testing.assert_array_equal(images[:classes], PHOTOS[np.arange(classes) % 10])
        np.testing.assert_array_equal(images[classes:], PHOTOS[10 + np.arange(classes) % 2])
        assert (labels, names[3]) == (2 * list(range(classes)), "class 03")
    assert "with 100 classes" in refused(*TRAIN, "--task=cifar100", "--data", paths[10])
    put(paths[10] / "train/class 00/0.png", writers.encoded(writers.flat(9)))
    assert "32x32" in refused(*TRAIN, "--task=cifar10")
    writers.cifar_binary(DATA, 100)
    assert read("cifar100")[1] == LABELS  # the records win


def test_cifar_as_torchvision_leaves_it_and_the_other_cifar(refused):
    writers.cifar_archive(DATA, 10)
    writers.cifar_pickles(DATA, 10)
    assert read("cifar10")[1] == LABELS
    assert "CIFAR-100 was not found in" in refused(*TRAIN, "--task=cifar100", "--data=data")


@pytest.mark.parametrize("keep", [0, 0.6, 0.999])
@pytest.mark.parametrize("form", ["python 2 pickles", "binary", "archive", "parquet", "fashion"])
def test_a_truncated_file_is_named(form, keep, refused):
    task = "fashion-mnist" if form == "fashion" else "cifar10"
    writers.fashion(DATA) if form == "fashion" else CIFAR_FORMS[form](DATA, 10)
    largest = max(filter(Path.is_file, DATA.rglob("*")), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: int(keep * largest.stat().st_size)])
    assert largest.name in refused(*TRAIN, "--task", task, "--data=data")
    assert not Path("runs").exists()


class Planted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (Planted(), "it asks for"),
        ({"data": np.array([Planted()])}, "it asks for"),
        ({"data": np.array([None])}, "does not hold CIFAR"),
        ({"data": PHOTOS.reshape(12, -1), "labels": [10] * 12}, "labels from 0 to 9"),
        ({"data": PHOTOS, "labels": LABELS}, "3,072 bytes each"),
    ],
)
def test_a_pickle_cannot_run_code_and_must_be_cifars(content, cause, refused):
    put(writers.cifar_pickles(DATA, 10) / "data_batch_3", pickle.dumps(content))
    error = refused(*TRAIN, "--task=cifar10")
    assert cause in error
    assert "data_batch_3" in error
    assert not Path("ran").exists()


@pytest.mark.parametrize("zipped", [True, False])
def test_fashion_mnist(zipped, cli):
    writers.fashion(DATA / "FashionMNIST/raw", zipped)
    shutil.copytree(DATA / "FashionMNIST", DATA / "MNIST")
    for given in (None, DATA):
        images, labels, _ = read("fashion-mnist", given)
        np.testing.assert_array_equal(images[..., 0], DIGITS)
        assert labels == LABELS
    assert cli(*TRAIN, "--task=fashion-mnist")[0] == 0


def test_an_absurd_idx_header_is_refused(refused):
    header = gzip.compress(struct.pack(">4I", 2051, 4_000_000_000, 28, 28))
    put(writers.fashion(DATA) / "train-images-idx3-ubyte.gz", header)
    assert "claims 4,000,000,000" in refused(*TRAIN, "--task=fashion-mnist", "--data=data")


@pytest.mark.parametrize("val", ["annotated", "sorted", "sorted in place"])
def test_tiny_imagenet(val, cli):
    writers.tiny_imagenet(DATA, val)
    images, labels, classes = read("tiny-imagenet")
    assert (images.shape, labels, classes) == ((6, 64, 64, 3), [0, 0, 1, 1, 0, 1], ("n01", "n02"))
    assert images.mean((1, 2, 3)) == pytest.approx([50, 50, 200, 200, 50, 200], abs=2)
    assert cli(*TRAIN, "--task=tiny-imagenet")[0] == 0


@pytest.mark.parametrize(
    ("task", "given"),
    [("imagenet", None), ("folder", "data"), ("folder", "data/imagenet/train")],
)
def test_class_folders_with_images_of_every_kind(task, given, cli):
    writers.image_folders(DATA / "imagenet")
    images, labels, classes = read(task, given)
    assert (labels, classes) == (([0] * 6 + [1] * 6) * 2, ("dark", "light"))
    assert np.abs(images - np.array([50, 200])[labels, None, None, None]).max() <= 2
    code, out, _ = cli(*TRAIN, "--task", task, *["--data", given] * bool(given))
    assert (code, "Skipping" in out) == (0, False)


def test_a_folder_without_validation_images_holds_some_out(cli):
    writers.image_folders(Path(), ["photos"])
    put(Path("photos/dark/x.heic"), b"")
    code, out, _ = cli(*TRAIN, "--task=folder", "--data=photos")
    assert code == 0
    assert "11 training and 1 test" in out
    assert "x.heic" in out


def write_folders(folders):
    for folder in folders.split():
        put(DATA / folder / "a.png", writers.encoded(Image.fromarray(PHOTOS[0])))


@pytest.mark.parametrize(
    ("folders", "named"),
    [
        ("cat dog val/cat val/dog", "data/val"),
        ("cat dog holdout/cat holdout/dog", "data/holdout"),
        ("cat dog Test", "data/Test"),
        ("train/cat train/dog train/val/cat train/val/dog", "data/train/val"),
    ],
)
def test_test_images_among_the_class_folders_are_not_trained_on(folders, named, refused):
    write_folders(folders)
    assert f"{named} looks like a set of test" in refused(*TRAIN, "--task=folder", "--data=data")


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("control test", ("control", "test")),
        ("invalid unsure valid", ("invalid", "unsure", "valid")),
        ("train/exam train/quiz train/test", ("exam", "quiz", "test")),
        ("train/1/1 train/1/2 train/2/1 train/2/2", ("1", "2")),  # numbered recordings
    ],
)
def test_classes_may_have_the_name_of_a_split_or_of_a_subfolder(folders, classes):
    write_folders(folders)
    assert read("folder", "data")[2] == classes


def test_a_photograph_is_turned_upright_and_transparency_is_white():
    image, exif = Image.new("RGBA", (4, 2)), Image.Exif()
    exif[0x0112] = 6
    opened = open_image(put(Path("a.png"), writers.encoded(image, exif=exif)), 3)
    assert (opened.size, opened.getpixel((0, 0))) == ((2, 4), (255, 255, 255))


@pytest.mark.parametrize("keep", [0, 300, -30])
def test_a_corrupt_image_is_named_before_training(keep, refused):
    path = writers.image_folders(DATA) / "val/light/a.jpg"
    path.write_bytes(writers.encoded(Image.fromarray(PHOTOS[0]), "JPEG")[:keep])
    assert "val/light/a.jpg" in refused(*TRAIN, "--task=folder", "--data=data")
    assert not Path("runs").exists()


def test_classes_that_disagree_are_refused(refused):
    (writers.image_folders(DATA) / "val/dark").rename("data/val/Dark")
    assert "'Dark' is only in" in refused(*TRAIN, "--task=folder", "--data=data")


@pytest.mark.parametrize(
    ("task", "advice"),
    [
        ("cifar100", "cifar-100-python.tar.gz"),
        ("tiny-imagenet", "tiny-imagenet-200.zip in ./data"),
        ("imagenet", "image-net.org, and put it in data/imagenet"),
        ("fashion-mnist", "dataset-fashion-mnist"),
        ("folder", "train/CLASS"),
    ],
)
def test_a_missing_set_says_where_to_get_it(task, advice, refused, monkeypatch):
    monkeypatch.setattr(fashion, "LOCATIONS", fashion.LOCATIONS[:2])
    assert advice in refused(*TRAIN, "--task", task)
    assert advice in refused(*TRAIN, "--task", task, "--data=nowhere")
