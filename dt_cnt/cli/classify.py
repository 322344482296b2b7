"""Classify images with a model that train-vision saved."""

import argparse

from dt_cnt.cli import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = flags.group(parser, "input")
    add("run", "a run folder, or its model.safetensors", "RUN", type=flags.path)
    add("images", "image files, or folders of them", "IMAGE", type=flags.path, nargs="+")
    add("--question", 'the question for a Sort-of-CLEVR model, such as "nearest red"', "TEXT")
    add("--model", "name your own model again, if the run was trained with one", "MODULE:FACTORY")
    add = flags.group(parser, "computation and output")
    seed = "the seed of the noise that a CNT model is given (default: 0)"
    add("--seed", seed, type=flags.SEED, default=0)
    flags.add_device(add)
    flags.add_json(add)


def _shown(name: object) -> str:
    """Quote a name that has a line break or an escape code, which would garble the output."""
    return str(name) if str(name).isprintable() else ascii(str(name))


def execute(args: argparse.Namespace) -> flags.Outcome:
    from dt_cnt.progress import Progress
    from dt_cnt.vision.classifier import image_files, load_classifier

    classifier = load_classifier(args.run, device=args.device, model=args.model)
    files = image_files(args.images)
    rows, lines = [], []
    with Progress("Classifying", len(files), "images") as progress:
        for file in files:
            answer = classifier.classify(file, question=args.question, seed=args.seed)
            rows.append({"image": str(file), **answer._asdict()})
            lines.append(f"{_shown(file)}: {_shown(answer.label)} ({answer.probability:.1%})")
            progress.advance()
    return flags.Outcome("\n".join(lines), {"predictions": rows})
