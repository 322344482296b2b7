"""Images in a folder for each class: ImageNet, TinyImageNet, and a user's own."""

import unicodedata
from pathlib import Path

import torch

from dt_cnt.errors import UserError
from dt_cnt.files import read_text
from dt_cnt.progress import say
from dt_cnt.vision.formats.search import locate, visible
from dt_cnt.vision.images import SUFFIXES
from dt_cnt.vision.splits import Dataset, Streamed

TINY_SIZE = 64
MAX_NESTING = 8  # of folders inside a class's own
VALIDATION = ("val", "valid", "validation")
NOT_IMAGES = (".txt", ".xml", ".json", ".csv", ".db", ".ini")  # skipped without a notice
LAYOUT = "train/CLASS/* and val/CLASS/*"
SOURCES = {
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
ByClass = dict[str, list[str]]


def images_under(folder: Path, skipped: list[str], depth: int = 0) -> list[str]:
    if depth > MAX_NESTING:
        raise UserError(f"{folder} is over {MAX_NESTING} folders deep. Is there a loop of links?")
    found = []
    for entry in visible(folder):
        if entry.is_dir():
            found += images_under(Path(entry), skipped, depth + 1)
        elif entry.name.lower().endswith(SUFFIXES):
            found.append(entry.path)
        elif not entry.name.lower().endswith(NOT_IMAGES):
            skipped.append(entry.path)
    return found


def _subfolder(folder: Path, *names: str) -> Path | None:
    inside = {entry.name.lower(): Path(entry) for entry in visible(folder) if entry.is_dir()}
    return next((inside[name] for name in names if name in inside), None)


def _by_class(folder: Path, ignoring: str = "") -> ByClass:
    found: ByClass = {}
    skipped: list[str] = []
    for entry in (e for e in visible(folder) if e.name != ignoring):
        if not entry.is_dir():
            skipped += [entry.path] * (not entry.name.lower().endswith(NOT_IMAGES))
            continue
        name = unicodedata.normalize("NFC", entry.name)  # macOS decomposes accents
        found[name] = images_under(Path(entry), skipped)
        if not found[name]:
            raise UserError(f"The class folder {entry.path} holds no {', '.join(SUFFIXES)} file.")
    if not found:
        raise UserError(f"{folder} has no class folders. Sort its images into one for each class.")
    if skipped:
        say(f"Skipping {len(skipped):,} files that are no images in a class, such as {skipped[0]}.")
    return found


def _annotated(listing: Path) -> ByClass:
    """Read TinyImageNet's validation labels: a file, its class and a box on each line."""
    found: ByClass = {}
    for number, line in enumerate(read_text(listing).splitlines(), 1):
        if fields := [field.strip('"') for field in line.split()]:
            if len(fields) < 2 or not (listing.parent / "images" / Path(fields[0]).name).is_file():
                raise UserError(f"Line {number} of {listing} does not name an image and its class.")
            image = listing.parent / "images" / Path(fields[0]).name
            found.setdefault(fields[1], []).append(str(image))
    return found


def _validation(root: Path, task: str) -> tuple[Path | None, ByClass]:
    # In the two ImageNets, test/ has no labels.
    folder = _subfolder(root, *VALIDATION, *["test"] * (task == "folder"))
    if folder is None:
        if task != "folder":
            raise UserError(f"{root} has no val folder beside train.")
        return None, {}
    listing, images = folder / "val_annotations.txt", folder / "images"
    if listing.is_file() and images.is_dir():
        inside = visible(images)
        if any(entry.name.lower().endswith(SUFFIXES) for entry in inside):
            return listing, _annotated(listing)
        if inside:  # sorted into class folders in place
            return images, _by_class(images)
    return folder, _by_class(folder, ignoring="images" if listing.is_file() else "")


def _find(task: str, given: Path | None) -> tuple[Path | None, Path]:
    """Return the folder that holds the splits, if there is one, and the training folder."""
    name, usual, advice = SOURCES[task]
    if given and given.is_file():
        raise UserError(f"{given} is a file. Unpack it, and pass its folder as --data.")
    if given and given.is_dir() and given.name.lower() == "train":
        return given.parent, given

    def split(folder: Path) -> bool:
        return _subfolder(folder, "train") is not None

    def of_classes(folder: Path) -> bool:
        classes = [Path(entry) for entry in visible(folder) if entry.is_dir()]
        pictured = (any(e.name.lower().endswith(SUFFIXES) for e in visible(c)) for c in classes)
        return task == "folder" and any(pictured)

    root = locate(given, list(map(Path, usual)), lambda f: split(f) or of_classes(f), name, advice)
    train = _subfolder(root, "train")
    return (None, root) if train is None else (root, train)


def read(task: str, given: Path | None, size: int, workers: int | None) -> Dataset:
    root, train_folder = _find(task, given)
    train = _by_class(train_folder)
    where, test = _validation(root, task) if root else (None, {})
    classes, tiny = tuple(sorted(train)), task == "tiny-imagenet"
    if len(classes) < 2:
        raise UserError(f"{train_folder} has one class folder. Classifying takes at least two.")
    if where and set(test) != set(train):
        odd = sorted(set(test) ^ set(train))
        only = train_folder if odd[0] in train else where
        raise UserError(
            f"The training and validation classes disagree in {len(odd):,} names: {odd[0]!r} is "
            f"only in {only}."
        )

    def split(files: ByClass) -> Streamed:
        paths = [path for name in classes for path in sorted(files[name])]
        counts = torch.tensor([len(files[name]) for name in classes])
        return Streamed(
            paths, torch.repeat_interleave(counts), TINY_SIZE if tiny else size, workers
        )

    if tiny:
        return Dataset(split(train).loaded(), split(test).loaded(), classes)
    return Dataset(split(train), split(test) if where else None, classes)
