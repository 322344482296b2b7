"""Classify images with a model that train-vision saved."""

import argparse

from dt_cnt.cli import flags
from dt_cnt.cli.outcome import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=flags.path, metavar="RUN", help="a run folder, or its model.safetensors")
    add("images", type=flags.path, nargs="+", metavar="IMAGE", help="files, or folders of them")
    add("--question", metavar="TEXT", help='for Sort-of-CLEVR, such as "nearest red"')
    add("--model", metavar="MODULE:FACTORY", help="the one that the run was trained with")
    add("--seed", type=flags.SEED, default=0, metavar="N", help="picks the noise (default: 0)")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--json", action="store_true")
    parser.set_defaults(command=execute)


def _shown(name: object) -> str:
    """Keep a name with a line break or an escape code from passing for output of ours."""
    return str(name) if str(name).isprintable() else ascii(str(name))


def execute(args: argparse.Namespace) -> Outcome:
    from dt_cnt.progress import Progress
    from dt_cnt.vision.classifier import image_files, load_classifier

    classifier, files = (
        load_classifier(args.run, device=args.device, model=args.model),
        image_files(args.images),
    )
    rows, lines = [], []
    with Progress("Classifying", len(files), "images") as progress:
        for file in files:
            found = classifier.classify(file, question=args.question, seed=args.seed)
            rows.append({"image": str(file), **found._asdict()})
            lines.append(f"{_shown(file)}: {_shown(found.label)} ({found.probability:.1%})")
            progress.advance()
    return Outcome("\n".join(lines), {"predictions": rows})
