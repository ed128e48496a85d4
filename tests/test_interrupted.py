"""However a real job is split or stopped, it ends in the rows of an unbroken run."""

import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from conftest import make_data, run_cli, saved_rows

KILLS = 20


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_pair):
    data = make_data(tmp_path_factory.mktemp("many"), count=48)
    return ("ask", data.images, "-q", data.questions, *tiny_pair, "--max-new-tokens", 3)


def results(folder):
    names = ("id", "best", "scores", "answer", "confidence", "error")
    return [[row[name] for name in names] for row in saved_rows(folder)]


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    run_cli(*job, "-o", out).ok()
    return results(out)


def start(*arguments, **options):
    command = [sys.executable, "-m", "autov_cli", *map(str, arguments)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options)


def count_rows(out):
    path = out / "results.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_rows(process, out, count):
    while count_rows(out) < count:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def test_kills_at_random_moments(job, unbroken, tmp_path):
    chance = random.Random(0)
    for turn in range(KILLS):
        before = count_rows(tmp_path)
        number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
        with start(*job, "-o", tmp_path) as process:
            if turn % 2:
                wait_for_rows(process, tmp_path, before + 1)
                time.sleep(chance.uniform(0, 0.01))
            else:  # while it starts
                number = signal.SIGKILL
                time.sleep(chance.uniform(0, 1))
            process.send_signal(number)
            assert "Traceback" not in process.stderr.read()
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    assert 0 < count_rows(tmp_path) < len(unbroken)
    run_cli(*job, "-o", tmp_path).ok()
    assert results(tmp_path) == unbroken


def test_two_shards(job, unbroken, tmp_path):
    for shard in ("0/2", "1/2"):
        run_cli(*job, "-o", tmp_path, "--shard", shard).ok()
    assert f"{len(unbroken)} kept" in run_cli(*job, "-o", tmp_path).ok().err
    assert results(tmp_path) == unbroken


def test_two_ray_workers_of_which_one_is_killed(job, unbroken, tmp_path):
    settings = {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | {
        "AUTOV_RAY_WORKERS": "2"
    }
    with start(*job, "-o", tmp_path, "--engine", "ray", "--device", "cpu", env=settings) as process:
        wait_for_rows(process, tmp_path, 1)
        children = psutil.Process(process.pid).children(recursive=True)
        workers = [each for each in children if "ray::MapWorker" in " ".join(each.cmdline())]
        assert len(workers) == 2 and count_rows(tmp_path) < len(unbroken)
        workers[0].kill()
        log = process.stderr.read()
    assert process.returncode == 0, log
    assert results(tmp_path) == unbroken


def test_a_closed_pipe_ends_the_job_quietly(job):
    with start(*job, "--json", stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert "Traceback" not in process.stderr.read()
    assert process.returncode == 128 + signal.SIGPIPE
