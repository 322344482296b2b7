"""Reading images from a folder for each class: ImageNet, TinyImageNet, CIFAR, and a user's own."""

import re
import unicodedata
from pathlib import Path

import torch

from dt_cnt.errors import MissingDataError, UserError
from dt_cnt.files import read_text
from dt_cnt.progress import say
from dt_cnt.vision.formats import parquet
from dt_cnt.vision.formats.search import locate, visible
from dt_cnt.vision.images import SUFFIXES, open_image
from dt_cnt.vision.splits import Dataset, Streamed, class_names

TINY_SIZE, TINY_CLASSES, TINY_COLUMNS = 64, 200, ("image", "label")
# The side of the images in each data set that is loaded into memory.
IN_MEMORY_SIZES = {"cifar10": 32, "cifar100": 32, "tiny-imagenet": TINY_SIZE}
MAX_NESTING = 8  # how deep folders may be nested inside a class folder
VALIDATION = ("val", "valid", "validation")
SPLITS = ("train", "test", *VALIDATION)
TESTED_ON = {
    "folder": (*VALIDATION, "test"),
    **dict.fromkeys(("imagenet", "tiny-imagenet"), VALIDATION),  # their test/ has no labels
    **dict.fromkeys(("cifar10", "cifar100"), ("test",)),
}
KAGGLE_LABELS = "LOC_val_solution.csv"
ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")
NOT_IMAGES = (".txt", ".xml", ".json", ".csv", ".db", ".ini")  # skipped without a notice
LAYOUT = "train/CLASS/* and val/CLASS/*"
SOURCES = {  # each task's name, its default locations, and how to get it
    "tiny-imagenet": (
        "TinyImageNet",
        ("data/tiny-imagenet-200", "data/tiny-imagenet"),
        "Unpack http://cs231n.stanford.edu/tiny-imagenet-200.zip in ./data, or pass --data.",
    ),
    "imagenet": (
        "ImageNet",
        ("data/imagenet",),
        f"Get ILSVRC2012 from https://image-net.org, and put it in data/imagenet as {LAYOUT}, "
        "or pass --data.",
    ),
    "folder": ("A folder of images", (), f"Pass --data a folder with {LAYOUT}, or with CLASS/*."),
}
ByClass = dict[str, list[str]]  # each class's image files


def images_under(folder: Path, skipped: list[str], depth: int = 0) -> list[str]:
    if depth > MAX_NESTING:
        raise UserError(f"{folder} is over {MAX_NESTING} folders deep. Is there a loop of links?")
    images = []
    for entry in visible(folder):
        if entry.is_dir():
            images += images_under(Path(entry), skipped, depth + 1)
        elif entry.name.lower().endswith(SUFFIXES):
            images.append(entry.path)
        elif not entry.name.lower().endswith(NOT_IMAGES):
            skipped.append(entry.path)
    return images


def _subfolder(folder: Path, *names: str) -> Path | None:
    inside = {entry.name.lower(): Path(entry) for entry in visible(folder) if entry.is_dir()}
    return next((inside[name] for name in names if name in inside), None)


def _by_class(folder: Path, ignoring: str = "") -> ByClass:
    by_class: ByClass = {}
    skipped: list[str] = []
    for entry in (e for e in visible(folder) if e.name != ignoring):
        if not entry.is_dir():
            if not entry.name.lower().endswith(NOT_IMAGES):
                skipped.append(entry.path)
            continue
        name = unicodedata.normalize("NFC", entry.name)  # macOS decomposes accents
        by_class[name] = images_under(Path(entry), skipped)
        if not by_class[name]:
            raise UserError(f"The class folder {entry.path} holds no {', '.join(SUFFIXES)} file.")
    for path in map(Path, skipped):  # ImageNet's archive holds one archive for each class
        is_class_archive = path.parent == folder and re.fullmatch(r"n\d{8}.tar", path.name)
        if is_class_archive and path.stem not in by_class:
            raise UserError(f"{path} is still packed. Unpack each into a folder of its name.")
    if not by_class:
        raise UserError(f"{folder} has no class folders. Sort its images into one for each class.")
    if skipped:
        say(f"Skipping {len(skipped):,} files that are not a class's images, such as {skipped[0]}.")
    return by_class


def _refuse_a_split_among_classes(folder: Path, beside_splits: bool) -> None:
    """Refuse a folder of test images that would be trained on as if it were a class.

    Such a folder repeats the class folders, or has a split's name. Names alone decide only where
    there is no `train` folder, and pairs such as `control` and `test` are taken as classes.
    """
    classes = {entry.name: Path(entry) for entry in visible(folder) if entry.is_dir()}
    inside = {name: {e.name for e in visible(path) if e.is_dir()} for name, path in classes.items()}
    flat = {name for name in classes if not inside[name]}
    names_decide = not beside_splits and len(classes) > 2 and "invalid" not in map(str.lower, flat)
    for name, path in classes.items():
        if len(inside[name] & flat) > 1 or (names_decide and name.lower() in TESTED_ON["folder"]):
            raise UserError(
                f"{path} looks like a set of test images, but lies among the class folders. Put "
                "the class folders in a folder named train, and any test images beside it, as "
                "val/CLASS/*."
            )


def _from_label_file(folder: Path, listing: Path) -> ByClass:
    """Read TinyImageNet's or Kaggle's validation labels. A line has an image, then its class."""
    files, labels = {Path(path).stem: path for path in images_under(folder, [])}, {}
    for number, line in enumerate(read_text(listing).splitlines(), 1):
        fields = re.findall(r'[^\s,;"]+', line)
        if not fields or "imageid" in line.lower():
            continue
        stems = [Path(field).stem for field in fields]
        place = next((place for place, stem in enumerate(stems) if stem in files), None)
        if place is None or len(fields) < 2:
            raise UserError(f"Line {number} of {listing} does not name an image and its class.")
        if files[stems[place]] in labels:
            raise UserError(f"Line {number} of {listing} labels {fields[place]} a second time.")
        labels[files[stems[place]]] = fields[(place + 1) % len(fields)]
    if not labels:
        raise UserError(f"{listing} labels no image.")
    if rest := [path for path in files.values() if path not in labels]:
        say(f"Skipping {len(rest):,} images that {listing} does not label, such as {rest[0]}.")
    by_class: ByClass = {}
    for path, name in labels.items():
        by_class.setdefault(name, []).append(path)
    return by_class


def _has_images(folder: Path) -> bool:
    return any(entry.name.lower().endswith(SUFFIXES) for entry in visible(folder))


def _validation(root: Path, task: str) -> tuple[Path | None, ByClass]:
    """Return the folder or file that labels the test images, and those images by class."""
    folder = _subfolder(root, *TESTED_ON[task])
    if folder is None:
        if task != "folder":
            raise UserError(f"{root} has no val folder beside train.")
        return None, {}
    if task == "folder" and (test := _subfolder(root, "test")) and test != folder:
        say(f"Testing on {folder}; {test} is not read.")
    if task == "imagenet" and _has_images(folder):
        above = (parent / KAGGLE_LABELS for parent in folder.absolute().parents[:4])
        if labels := next(filter(Path.is_file, above), None):
            return labels, _from_label_file(folder, labels)
        raise UserError(
            f"The images in {folder} have no labels. Sort them into a folder for each class, or "
            f"put Kaggle's {KAGGLE_LABELS} beside that folder."
        )
    listing, images = folder / "val_annotations.txt", folder / "images"
    if listing.is_file() and images.is_dir():
        if _has_images(images):
            return listing, _from_label_file(images, listing)
        if visible(images):  # sorted into class folders in place
            return images, _by_class(images)
    return folder, _by_class(folder, ignoring="images" if listing.is_file() else "")


def _training_folder(folder: Path) -> Path | None:
    """Return the `train` subfolder, unless "train" is a class, as it is beside `bus` and `car`."""
    train = _subfolder(folder, "train")
    if train is None or "annotations" in (folder.name.lower(), folder.parent.name.lower()):
        return None  # Kaggle's bounding boxes have the same folder layout as its images
    others = [e for e in visible(folder) if e.is_dir() and e.name.lower() not in SPLITS]
    sorted_inside = any(entry.is_dir() for entry in visible(train))
    return None if others and _has_images(train) and not sorted_inside else train


def find(task: str, given: Path | None) -> Path:
    """Return the folder that holds the splits, or the classes, or TinyImageNet's parquet."""
    name, locations, advice = SOURCES[task]
    if given and given.is_file() and given.suffix != ".parquet":
        raise UserError(f"{given} is a file. Unpack it, and pass its folder as --data.")
    if given and given.is_dir() and given.name.lower() == "train":
        return given.parent

    def holds(folder: Path) -> bool:
        if _training_folder(folder) or _tiny_parquet(task, folder):
            return True
        return task == "folder" and any(_has_images(Path(e)) for e in visible(folder) if e.is_dir())

    roots = [given] if given else list(map(Path, locations))
    try:
        return locate(given, roots, holds, name, advice)
    except MissingDataError:
        entries = (entry for root in roots if root.is_dir() for entry in visible(root))
        packed = [entry.path for entry in entries if entry.name.lower().endswith(ARCHIVES)]
        if not packed:
            raise
        how = f"Unpack it, so that there is {LAYOUT}."
        if task == "imagenet":
            how += (
                " ILSVRC2012_img_train.tar goes into train, and each archive in it into a folder "
                "of its name. ILSVRC2012_img_val.tar goes into val, sorted by class or with "
                f"Kaggle's {KAGGLE_LABELS} beside it."
            )
        raise MissingDataError(f"{' and '.join(packed[:3])}: still packed. {how}") from None


def has_splits(folder: Path, classes: int, side: int) -> bool:
    """Return whether train/CLASS/* is beside test/, and has this class count and image size."""
    train = _subfolder(folder, "train")
    if train is None or _subfolder(folder, "test") is None:
        return False
    class_folders = [Path(entry) for entry in visible(train) if entry.is_dir()]
    first = images_under(class_folders[0], [])[:1] if len(class_folders) == classes else []
    return any(open_image(Path(path), 3).size == (side, side) for path in first)


def _tiny_parquet(task: str, folder: Path) -> list[Path]:
    is_tiny = task == "tiny-imagenet"
    return parquet.training_files(folder, TINY_COLUMNS, TINY_SIZE) if is_tiny else []


def _from_parquet(folder: Path, training: list[Path]) -> Dataset:
    validation = sorted(folder.glob("val*.parquet"))
    if not validation:
        raise UserError(f"{folder} has no valid*.parquet beside its training files.")
    (train, names), (test, _) = (
        parquet.read_split(files, TINY_COLUMNS, TINY_SIZE, TINY_CLASSES)
        for files in (training, validation)
    )
    return Dataset(train, test, class_names(names, TINY_CLASSES))


def read(location: Path, task: str, size: int, workers: int | None) -> Dataset:
    """Read the folder that `find` returned."""
    train_folder = _training_folder(location) or location
    root = None if train_folder == location else location
    if root is None and (files := _tiny_parquet(task, location)):
        return _from_parquet(location, files)
    if task == "folder":
        _refuse_a_split_among_classes(train_folder, beside_splits=root is not None)
    train = _by_class(train_folder)
    where, test = _validation(root, task) if root else (None, {})
    classes, side = tuple(sorted(train)), IN_MEMORY_SIZES.get(task, size)
    if len(classes) < 2:
        raise UserError(f"{train_folder} has one class folder. Classifying takes at least two.")
    if where and set(test) != set(train):
        unmatched = sorted(set(test) ^ set(train))
        only = train_folder if unmatched[0] in train else where
        raise UserError(
            f"The training and validation classes disagree in {len(unmatched):,} names: "
            f"{unmatched[0]!r} is only in {only}."
        )

    def split(files: ByClass) -> Streamed:
        paths = [path for name in classes for path in sorted(files[name])]
        counts = torch.tensor([len(files[name]) for name in classes])
        return Streamed(paths, torch.repeat_interleave(counts), side, workers)

    if task in IN_MEMORY_SIZES:
        return Dataset(split(train).loaded(), split(test).loaded(), classes)
    return Dataset(split(train), split(test) if where else None, classes)
