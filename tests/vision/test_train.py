"""train-vision and classify, as users run them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import dt_cnt
from dt_cnt.vision import shapes
from tests.helpers import as_flags, assert_same_run, lines, start_script, wait_until
from tests.vision import writers
from tests.vision.writers import TINY

SMALL = TINY | {"data.train_images": 20, "data.test_images": 8}


@pytest.mark.parametrize("task", ["folder", "cifar10"])
def test_a_killed_run_resumes_exactly(task, cli):
    data = (
        writers.image_folders(Path("d")) if task == "folder" else writers.cifar_binary(Path(), 10)
    )
    longer = {"steps": 90, "train.log_every": 4, "train.validate_every": 20, "data.size": 16}
    longer |= {"data.mixup": 1, "model.dropout": 0.1, "task": task, "method": "cnt"}
    arguments = *as_flags(TINY | longer), "--data", data, "--checkpoint-every=7", "--out"
    process = start_script("train_vision.py", *arguments, "broken")
    wait_until(lambda: lines("broken") >= 4, process)
    process.kill()
    process.communicate()
    assert not Path("broken/result.json").exists()
    assert "Resuming" in cli("train-vision", *arguments, "broken", "--set=data.workers=3")[1]
    cli("train-vision", *arguments, "unbroken")
    assert_same_run("broken", "unbroken")


def test_the_result_and_a_second_start(cli, refused):
    command = "train-vision", "--task=sort-of-clevr", "--cnt", "--noise=laplace", *as_flags(SMALL)
    assert "from the question alone" in cli(*command)[1]
    [run] = Path("runs").iterdir()
    result = json.loads((run / "result.json").read_text())
    by_type = [result[f"accuracy_{name}"] for name in ("unary", "binary", "ternary")]
    assert result["accuracy"] == pytest.approx(np.mean(by_type))
    assert (result["test_examples"], result["split"]) == (240, "test")
    assert "hinted_accuracy@0.1" in (run / "metrics.jsonl").read_text()
    assert "finished already" in cli(*command)[1]
    assert "(--channels) = 2, not 4" in refused("train-vision", "--out", run, "--channels=4")
    assert "no atari run" in refused("train-atari", "--out", run)
    assert "not an Atari model" in refused("eval-rollout", run)

    image = writers.put(Path("scene.png"), writers.encoded(writers.flat(9)))
    assert "needs a question" in refused("classify", run, image)
    assert cli("classify", run, image, "--question=box red blue")[1].startswith("scene.png: ")


def test_other_data_cannot_resume_a_run(refused):
    config = TINY | {"task": "folder", "data": writers.image_folders(Path("d")), "out": "run"}
    dt_cnt.train_vision(config)
    shutil.move("d", "moved")
    assert dt_cnt.train_vision(config | {"data": "moved"})["update"] == 3
    Path("moved/train/dark/a.jpg").unlink()
    assert "other data" in refused("train-vision", "--out=run", "--data=moved")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--task=mnist"], "invalid choice"),
        (["--data=photos"], "takes no --data"),
        (["--epochs=0"], "--epochs"),
        (["--batch-size=1"], "BatchNorm needs"),
        (["--set=train.micro_batch=2"], "BatchNorm needs"),
        (["--set=model.chanels=2"], "Did you mean model.channels?"),
        (["--task=sort-of-clevr", "--set=data.flip=true"], "falsify"),
    ],
)
def test_mistakes_leave_no_run(arguments, cause, refused):
    assert cause in refused("train-vision", *as_flags(SMALL), *arguments)
    assert not Path("runs").exists()


def test_a_saved_model_classifies_files_images_and_arrays_without_its_data(cli, refused, trained):
    chosen = {"task": "folder", "data": writers.image_folders(Path("d")), "data.size": 16}
    result = dt_cnt.train_vision(TINY | chosen | {"cnt": True, "steps": 60, "batch_size": 12})
    assert result["accuracy"] == 1
    model = shutil.copy(Path(result["run"], "model.safetensors"), "alone.safetensors")
    shutil.move("d/val", "new")
    shutil.rmtree("d")
    rows = json.loads(cli("classify", model, "new", "--json")[1])["predictions"]
    assert [row["label"] for row in rows] == ["dark"] * 6 + ["light"] * 6

    classifier, image = dt_cnt.load_classifier(model), Image.open(rows[0]["image"])
    for given in (rows[0]["image"], image, np.asarray(image)):
        assert classifier.classify(given).probabilities == rows[0]["probabilities"]
    with pytest.raises(dt_cnt.UserError, match="uint8"):
        classifier.classify(np.zeros((8, 8)))
    assert "nowhere.png: No such file" in refused("classify", model, "nowhere.png")
    assert "takes no question" in refused("classify", model, "new", "--question=left red")
    assert "not a vision model" in refused("classify", trained, "new")


def test_a_shapes_model_combines_its_two_heads():
    classifier = dt_cnt.load_classifier(dt_cnt.train_vision(SMALL)["run"])
    [image], _ = shapes.generate(1, np.random.default_rng(0))
    four_sides, equal = classifier.model(torch.from_numpy(image)[None])[0].sigmoid().tolist()
    chances = classifier.classify(image[0]).probabilities
    assert chances["rectangle"] == pytest.approx(four_sides * (1 - equal), abs=1e-6)
    assert chances["equilateral triangle"] == pytest.approx((1 - four_sides) * equal, abs=1e-6)
