"""The folder of scores: its format, a kill, a failed write, and folders that are not ours."""

import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pandas
import pyarrow.parquet
import pytest
import torch
from transformers import TrainerCallback

import gradwire as gw
from gradwire.integrations.transformers import probe_trainer
from tests.integrations import reference as r
from tests.integrations.trainer_setup import trainer_for

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.slow

VERSION_1 = Path(__file__).with_name("scores_v1")
"""Two steps of `train(folder, 2, **STORED)`, as the first version of the format has them."""
STORED = {"ids": "source", "project": 4, "seed": 3, "dot": {"transformer.ln_f.bias": torch.ones(8)}}


def train(folder, steps, resume=None, after_step=lambda step: None, **options):
    class After(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            after_step(state.global_step)

    more = {"per_device_train_batch_size": 2, "save_strategy": "steps", "save_steps": 2}
    more |= {"learning_rate": 0.02, "lr_scheduler_type": "constant"}
    trainer = trainer_for(r.gpt2(), r.rows(6), folder, max_steps=steps, **more)
    trainer.add_callback(After())
    with probe_trainer(trainer, gw.per_example(trainer.model), folder / "scores", **options):
        trainer.train(resume)
    return pandas.read_parquet(folder / "scores")


def assert_same(found, expected):
    assert list(found) == list(expected)
    assert found[["step", "id"]].equals(expected[["step", "id"]])
    for column in list(found)[2:]:
        both = [torch.stack([*map(torch.tensor, table[column])]) for table in (found, expected)]
        torch.testing.assert_close(*both, rtol=1e-3, atol=1e-4)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def in_a_process(function, *args, **kwargs):
    """Return the exit code. A fork of this process could hang on the threads of earlier tests."""
    process = multiprocessing.get_context("forkserver").Process(None, function, None, args, kwargs)
    process.start()
    process.join(300)
    process.kill()
    return process.exitcode


def test_a_folder_of_version_1_is_read_and_continued(tmp_path):
    stored = pyarrow.parquet.read_table(VERSION_1)
    assert json.loads(stored.schema.metadata[b"gradwire"]) == {
        "format": 1,
        "projection": {"k": 4, "seed": 3, "version": 1},
    }
    assert stored.column_names == ["step", "id", "norm", "dot", "projection"]
    whole = train(tmp_path, 3, **STORED)
    assert_same(whole[whole.step <= 2], stored.to_pandas())
    shutil.rmtree(tmp_path / "scores")
    shutil.copytree(VERSION_1, tmp_path / "scores")
    assert_same(train(tmp_path, 3, str(tmp_path / "checkpoint-2"), **STORED), whole)


LARGE = {"project": 2**16}  # two steps fill a file


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    return train(tmp_path_factory.mktemp("undisturbed"), 6, **LARGE)


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def kill_between_steps(step):
    if step == 5:
        os.kill(os.getpid(), signal.SIGKILL)


def kill_inside_a_write(step):
    if step == 5:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        limit_file_size(700_000)


@pytest.mark.parametrize(
    ("kill", "cause"), [(kill_between_steps, "SIGKILL"), (kill_inside_a_write, "SIGXFSZ")]
)
def test_a_kill_leaves_each_finished_step(kill, cause, undisturbed, tmp_path):
    assert in_a_process(train, tmp_path, 6, after_step=kill, **LARGE) == -getattr(signal, cause)
    assert_same(pandas.read_parquet(tmp_path / "scores"), undisturbed[undisturbed.step <= 5])
    assert_same(train(tmp_path, 6, True, **LARGE), undisturbed)
    assert len(list((tmp_path / "scores").glob("step-*"))) == 3
    (aside,) = (tmp_path / "scores" / "_superseded").iterdir()
    assert list(pandas.read_parquet(aside).step) == [5, 5]


def fail_to_write(folder):
    with pytest.raises(gw.GradwireError, match=r"Could not write scores .* too large"):
        train(folder, 6, after_step=lambda n: n == 3 and limit_file_size(700_000), **LARGE)


def test_a_failed_write_stops_the_run_before_its_next_checkpoint(undisturbed, tmp_path):
    assert in_a_process(fail_to_write, tmp_path) == 0
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert not list((tmp_path / "scores").glob(".*"))
    assert_same(pandas.read_parquet(tmp_path / "scores"), undisturbed[undisturbed.step <= 3])
    assert_same(train(tmp_path, 6, True, **LARGE), undisturbed)


def test_scores_that_do_not_fit_the_folder_change_nothing(tmp_path):
    train(tmp_path, 4, **STORED)
    folder, checkpoint = tmp_path / "scores", str(tmp_path / "checkpoint-2")
    (file,) = folder.iterdir()

    def refused(message, resume=checkpoint, **changes):
        before = contents(folder)
        with pytest.raises(gw.GradwireError, match=message):
            train(tmp_path, 4, resume, **STORED | changes)
        assert contents(folder) == before

    refused("already has step-", None)
    refused("'seed': 3", seed=4)
    refused("id: string", ids=None)
    refused("dot: float", dot=None)
    rows = pyarrow.parquet.read_table(file)
    pyarrow.parquet.write_table(rows.replace_schema_metadata({"gradwire": '{"format": 2}'}), file)
    refused("Upgrade gradwire")
    file.write_bytes(b"PAR1")
    refused("damaged")
    (folder / "notes.txt").touch()
    refused("already has notes.txt")


def test_two_runs_do_not_share_a_folder(tmp_path):
    def intrude(step):
        if step == 2:
            (tmp_path / "scores" / "step-000000003.parquet").write_bytes(b"theirs")

    with pytest.raises(gw.GradwireError, match="Another run"):
        train(tmp_path, 4, after_step=intrude, **LARGE)
    assert (tmp_path / "scores" / "step-000000003.parquet").read_bytes() == b"theirs"
