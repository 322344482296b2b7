import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dt_cnt
from dt_cnt import config, tasks
from dt_cnt.envs.atari import datasets
from dt_cnt.studies import slurm, sweep
from dt_cnt.studies.study import SlurmSettings, built_in_studies, read_study
from dt_cnt.training.resolver import apply_preset
from dt_cnt.vision import presets
from tests.helpers import ROOT, TINY, assert_same_run, lines, make_episodes, wait_until
from tests.vision import writers

LONG = {"steps": 70, "train.log_every": 5, "checkpoint_every": 20}


@pytest.fixture
def study(store_path):
    def write(grid, rest="", **changes):
        settings = TINY | {"data": str(store_path)} | changes
        given = "\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items())
        text = f'command = "train-atari"\n[settings]\n{given}\n[grid]\n{grid}\n{rest}'
        Path("s.toml").write_text(text)
        return "s.toml"

    return write


@pytest.fixture(scope="module")
def unbroken(store_path, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken") / "run"
    return dt_cnt.train_atari(TINY | LONG | {"data": store_path, "cnt": True, "out": out})["run"]


@pytest.mark.parametrize(
    "whom", ["all", pytest.param("the sweep alone", marks=pytest.mark.long), "SIGTERM"]
)
def test_a_killed_study_ends_as_an_unbroken_one_and_repeats_no_run(whom, study, unbroken, cli):
    file = study('method = ["baseline", "cnt"]', **LONG)
    first, second = (Path(f"runs/s/method={method}") for method in ("baseline", "cnt"))
    if whom != "all":  # which spares starting a process
        dt_cnt.train_atari(
            config.merged(read_study(Path(file)).points[0].overlays, "quick") | {"out": first}
        )
    process = subprocess.Popen([sys.executable, ROOT / "scripts/sweep.py", file], process_group=0)
    wait_until(lambda: lines(second) > 5, process)
    if whom == "all":
        os.killpg(process.pid, signal.SIGKILL)
    else:
        process.send_signal(signal.SIGTERM if whom == "SIGTERM" else signal.SIGKILL)
    assert process.wait() == (143 if whom == "SIGTERM" else -9)
    before = {path: path.stat().st_mtime_ns for path in first.iterdir()}
    code, out, _ = cli("sweep", file)
    assert code == 0, out
    assert before == {path: path.stat().st_mtime_ns for path in first.iterdir()}
    assert_same_run(second, unbroken)
    if whom == "all":
        assert "Resuming from update" in (second / "output.log").read_text()


def test_it_goes_on_past_a_failed_run_and_names_it(study, cli):
    code, out, _ = cli("sweep", study("optim.lr = [1e30, 1e-3]"), "--jobs=2")
    assert code == 1
    assert "optim.lr=1e+30 failed: The loss or the weights became NaN" in out.splitlines()[-1]
    assert Path("runs/s/optim.lr=0.001/result.json").exists()

    # The divergence is told from the folders, from the results file alone, and once from both.
    assert "diverged" in cli("runs", "runs/s")[1]
    assert cli("sweep", "s.toml", "--dry-run")[1].startswith("diverged")
    for source in "runs/s/optim.lr=1e+30", "runs/s/results.jsonl", "runs/s":
        told = cli("report", source)[1]
        assert told.count("seed 0 diverged by update") == 1
        assert "flatters their arms: 1 of Breakout, baseline." in told

    # The line does not stop another try, and a try that finishes does not erase it.
    shutil.rmtree("runs/s/optim.lr=1e+30")
    file = study('optim.lr = [{ name = "1e+30", optim.lr = 2e-3 }, 1e-3]')
    [point] = read_study(Path(file)).unfinished
    dt_cnt.train_atari(config.merged(point.overlays, "quick") | {"out": point.run.folder})
    assert cli("sweep", file)[0] == cli("sweep", file)[0] == 0
    held = [json.loads(line) for line in point.results.read_text().splitlines()]
    assert [line["result"] is None for line in held if line["run"] == point.name] == [True, False]


def test_a_vision_study_runs_with_a_table_and_a_config_file(cli):
    Path("base.toml").write_text("channels = 2\ndata = { train_images = 8, test_images = 4 }")
    Path("v.toml").write_text(
        'command = "train-vision"\n[settings]\nconfig = "base.toml"\nsteps = 2\n'
        '[grid]\narm = [{ name = "a b/$(c)", cnt = true, noise = "laplace" }]'
    )
    assert cli("sweep", "v.toml", "--out", "o; p", "--set", "seed=4")[0] == 0
    [folder] = Path("o; p").glob("arm=*")
    saved = config.flatten(json.loads((folder / "config.json").read_text())["settings"])
    keys = "cnt.method", "cnt.noise", "model.channels", "train.seed"
    assert [saved[key] for key in keys] == ["cnt", "laplace", 2, 4]


def test_data_is_prepared_once_before_any_run(study, monkeypatch):
    prepared, store = [], datasets._open_run_store
    monkeypatch.setattr(
        datasets, "_open_run_store", lambda e: prepared.append(e.settings.data.seed) or store(e)
    )
    read = read_study(Path(study("seed = [0, 1, 2]\ndata_seed = [5, 6]")))
    sweep.prepare(read, sweep.check(read, here=True))
    assert prepared == [5, 6]


def test_a_dry_run_lists_and_writes_nothing(cli):
    code, out, _ = cli(
        "sweep", "atari-quick.toml", "--dry-run", "--set", "game=Breakout", "seed=[3,4]"
    )
    assert code == 0
    assert out.splitlines()[0].split() == [
        "new",
        "runs/atari-quick/seed=3,game=Breakout",
    ]
    assert out.splitlines()[-1] == "2 runs, 2 of them to do."
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("name", "command"), [("paper-atari", "download"), ("atari-replay", "collect --preset quick")]
)
def test_a_dry_run_names_every_missing_game_and_how_to_get_it(cli, name, command):
    code, _, message = cli("sweep", f"{name}.toml", "--dry-run", "--set", "seed=0")
    assert code == 2
    lines = message.splitlines()[1:]
    for game, line in zip(["Breakout", "Qbert", "Pong", "Seaquest"], lines, strict=True):
        assert f"`dt-cnt prepare-data {command} --game {game}`" in line


def test_a_dry_run_names_every_missing_image_set_and_where_to_get_it(cli):
    writers.cifar_binary(Path("data"), 10)
    command = "sweep", "paper-classification.toml", "--dry-run", "--set", "seed=0"
    code, _, message = cli(*command)
    assert code == 2
    assert "CIFAR-10 was" not in message
    for source in "cifar-100-python.tar.gz", "tiny-imagenet-200.zip", "image-net.org":
        assert message.count(source) == 1
    assert cli(*command, "task=cifar10")[1].endswith("4 runs, 4 of them to do.\n")


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ('method = ["cnt", "cnnt"]', "In the run method=cnnt"),
        ("sed = [0]", "Did you mean seed?"),
        ("seed = [1, 1]", "2 times"),
        ("seed = []", "no value for seed"),
        ("steps = [1, 2]", "sets steps twice"),
        ('out = ["a"]', "Pass --out"),
        ('game = ["Breakout", "Pong"]', "In the run game=Pong"),
        ('device = ["cpu", "cuda:99"]', "cuda:99"),
        ("[gird]\nseed = [0]", "Did you mean grid?"),
        ('[slurm]\npartition = "a\\nrm x"', "slurm.partition"),
        (f"seed = {list(range(200))}\ndata_seed = {list(range(200))}", "40,000 points"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_point_is_refused_before_any_starts(grid, message, study, refused):
    assert message in refused("sweep", study(grid))
    assert not Path("runs").exists()


def test_a_batch_too_small_for_batchnorm_is_refused_before_any_starts(refused):
    Path("v.toml").write_text(
        'command = "train-vision"\n[grid]\nmodel = ["vit", "resnet9"]\nbatch_size = [2, 1]'
    )
    assert "run model=resnet9,batch_size=1: BatchNorm" in refused("sweep", "v.toml", "--dry-run")


def test_cores_and_gpus_are_divided(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    found = [(one["OMP_NUM_THREADS"], one["CUDA_VISIBLE_DEVICES"]) for one in sweep.shares(3)]
    assert found == [("5", "5"), ("5", "7"), ("5", "5")]


@pytest.mark.parametrize(("device", "seen"), [("cuda", "7"), ("cuda:1", "5,7")])
def test_a_run_that_names_its_gpu_sees_them_all(device, seen, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    monkeypatch.setattr(sweep.subprocess, "Popen", lambda *_, env, **__: env)
    Path("s.toml").write_text(f'command = "train-vision"\n[settings]\ndevice = "{device}"')
    [point] = read_study(Path("s.toml")).points
    assert sweep.start(point, {"CUDA_VISIBLE_DEVICES": "7"})["CUDA_VISIBLE_DEVICES"] == seen


@pytest.mark.parametrize("path", built_in_studies().values(), ids=lambda path: path.stem)
def test_each_point_of_our_studies_is_another_valid_run(path):
    points, preset = read_study(path).points, "paper" if path.stem.startswith("paper") else "quick"
    resolved, preset = set(), "demos" if path.stem.startswith("pusht") else preset
    for point in points:
        chosen = config.merged(point.overlays, preset)
        if point.task == "vision":
            settings = presets.resolve(point.overlays)
        else:
            settings, _ = apply_preset(tasks.TASKS[point.task], preset, chosen)
        resolved.add(repr(settings))
        assert chosen.get("preset", "demos") == preset  # cameras take that one by default
    assert len(resolved) == len(points) == {"paper-atari": 120}.get(path.stem, len(points))


@pytest.mark.long
def test_a_preempted_job_is_requeued_and_ends_as_an_unbroken_run(study, unbroken, monkeypatch):
    monkeypatch.setattr(slurm, "CLUSTER", "local")
    read = read_study(Path(study('method = ["cnt"]', **LONG)))
    [job], [point] = slurm.submit(read, slurm.executor(read, None)), read.points
    wait_until(lambda: lines(point.run.folder) > 2, job._process)
    children = Path(f"/proc/{job.job_id}/task/{job.job_id}/children")
    if not children.exists():
        job.result()
        pytest.skip("finding the job's task needs Linux's /proc")
    os.kill(int(children.read_text()), signal.SIGUSR2)
    job.result()
    assert "Stopped at update" in point.log.read_text()
    assert json.loads(read.results.read_text())["run"] == point.name
    assert_same_run(point.run.folder, unbroken)


def test_a_job_whose_run_diverges_fails_and_leaves_its_line(study):
    read = read_study(Path(study("optim.lr = [1e30]")))
    with pytest.raises(RuntimeError, match="became NaN"):
        slurm.Job()(*read.points)
    line = json.loads(read.results.read_text())
    assert (line["run"], line["result"]) == ("optim.lr=1e+30", None)
    assert line["diverged"] > 0


def test_the_batch_script_is_a_requeueing_array(study, cli, refused, monkeypatch):
    file = study("seed = [0, 1, 2]", '[slurm]\npartition = "gpu"\ngpus-per-node = 1')
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", str(Path("bin").resolve()))
    assert "needs sbatch" in refused("sweep", file, "--slurm")
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text('#!/bin/sh\n/bin/cp "$1" script\necho Submitted batch job 77')
        Path("bin", name).chmod(0o755)
    code, out, _ = cli("sweep", file, "--slurm", "--jobs=2", "--set", "slurm.time=90")
    assert (code, "3 runs as job 77" in out) == (0, True)
    options = set(Path("script").read_text().replace("#SBATCH ", "").splitlines())
    assert {"--array=0-2%2", "--requeue", "--time=90", "--signal=USR2@90"} <= options
    assert {"--partition=gpu", "--gpus-per-node=1", "--cpus-per-task=4", "--mem=16G"} <= options


def test_a_refusal_by_sbatch_is_passed_on_and_a_large_grid_takes_several_arrays(
    study, cli, refused, monkeypatch
):
    file = study("seed = [0, 1, 2, 3, 4]", "[slurm]\nmax_array_size = 3\ncpus_per_task = 6")
    Path("bin").mkdir()
    monkeypatch.setenv("PATH", str(Path("bin").resolve()))
    for name in ("sbatch", "srun"):
        Path("bin", name).write_text("#!/bin/sh\necho sbatch: error: invalid partition >&2; exit 1")
        Path("bin", name).chmod(0o755)
    assert "invalid partition" in refused("sweep", file, "--slurm")
    Path("bin/sbatch").write_text('#!/bin/sh\n/bin/cat "$1" >> all\necho Submitted batch job $$')
    assert "5 runs as jobs" in cli("sweep", file, "--slurm", "--jobs=4")[1]
    scripts = Path("all").read_text()
    assert re.findall(r"--array=(.*)", scripts) == ["0-2%2", "0-1%2"]
    assert len(re.findall(r"^srun .*--cpus-per-task=6 ", scripts, re.M)) == 2
    assert SlurmSettings().max_array_size == 1001


@pytest.mark.parametrize(
    ("grid", "given"),
    [
        ("method = ['baseline', 'cnt']\nseed = [0, 1]", ["cnt.method=only-noise", "train.seed=7"]),
        ("cnt.method = ['baseline', 'cnt']\ntrain.seed = [0]", ["method=only-noise", "seed=7"]),
    ],
)
def test_either_spelling_replaces_an_axis(grid, given, study):
    [point] = read_study(Path(study(grid)), None, given).points
    assert re.sub(r"\w+\.", "", point.name) == "method=only-noise,seed=7"
    chosen = config.merged(point.overlays, "quick")
    assert (chosen["cnt.method"], chosen["train.seed"]) == ("only-noise", 7)


@pytest.mark.parametrize(
    ("grid", "settings", "given"),
    [
        ("arm = [{ name = 'a', method = 'cnt' }]", {}, ["--set=cnt.method=baseline"]),
        ("train.epochs = [1, 2]", {}, []),  # the study's steps would win
        ("seed = [1, 2]", {"quick.seed": 3}, []),
    ],
)
def test_no_setting_silently_overrides_an_axis(grid, settings, given, study, refused):
    assert "would override" in refused("sweep", study(grid, **settings), *given)


def test_a_study_goes_on_from_its_results_file_alone(study, store_path, cli, refused):
    data = shutil.copy(store_path, Path("d.h5").resolve())
    playing = {"data": str(data), "eval_episodes": 1, "eval.max_steps": 5}
    file = study("arm = [{ name = 'mine', cnt = true }]\nseed = [0, 1]", **playing)
    command = "sweep", file, "--results=kept.jsonl"
    assert cli(*command, "--set=seed=0")[0] == 0
    shutil.rmtree("runs")
    before = Path(file).read_text()
    Path(file).write_text(before.replace("= 6", "= 7", 1))
    assert "train.steps (--steps) = 6, not 7" in refused(*command)
    Path(file).write_text(before)
    assert cli(*command)[0] == 0
    assert [path.name for path in Path("runs/s").iterdir()] == ["arm=mine,seed=1"]
    text = Path("kept.jsonl").read_text()
    assert [json.loads(line)["run"][-1] for line in text.splitlines()] == ["0", "1"]
    assert "/" not in text
    out = cli("report", "kept.jsonl", "runs/s")[1]
    assert ("Left out" in out, "Runs counted: 2" in out) == (False, True)
    assert "| mine | 2 |" in Path("runs/report/report.md").read_text()

    shutil.rmtree("runs")
    dt_cnt.write_store(data, make_episodes([9]), game="Breakout", overwrite=True)
    assert "other data" in refused(*command)
    Path("kept.jsonl").write_text(f"<<<<<<< HEAD\n{text}")
    assert "Line 1 of kept.jsonl" in refused(*command)
    assert "Left out kept.jsonl:1" in cli("report", "kept.jsonl")[1]
