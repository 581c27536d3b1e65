"""`export` loses no file, and never leaves a folder that loads wrongly."""

import errno
import fcntl
import itertools
import multiprocessing
import os
import shutil
import subprocess
import threading

import pytest
import torch
from qat_helpers import (
    build,
    contents,
    load,
    logits,
    sd3,
    sentence_transformer,
    tokenizer,
    tokens,
    transformers,
)

from torch_ops import qat

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")
FILES = {"config.json", "generation_config.json", "model.safetensors", "torch_ops_qat.json"}


def prepared(recipe="w4a16", kind="dense"):
    return qat.prepare(build(kind, torch.bfloat16, num_hidden_layers=1), recipe)


@pytest.fixture
def out(tmp_path):
    """Holds an earlier export, and a file of the user's."""
    qat.export(prepared("mxfp4a16"), tmp_path / "out")
    (tmp_path / "out/notes.txt").write_text("mine")
    return tmp_path / "out"


def assert_holds(folder, model):
    assert torch.equal(logits(load(folder)), logits(model))
    assert (folder / "notes.txt").read_text() == "mine"
    assert not list(folder.glob(".*"))


def assert_refused(model, folder, monkeypatch, cause="holds a model that this function did not"):
    before, changed = contents(folder), folder.stat().st_mtime_ns
    monkeypatch.setattr(qat.exporting.snapshot, "take", lambda *_: pytest.fail("it began to work"))
    with pytest.raises(ValueError, match=rf"folder \S+ {cause}.* choose another"):
        qat.export(model, folder)
    assert contents(folder) == before and folder.stat().st_mtime_ns == changed


def started(work):
    """Runs `work` in a copy of this process, which may end as abruptly as it likes."""

    def run():
        torch.set_num_threads(1)  # the threads of OpenMP do not survive a fork
        work()

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def exit_code(process):
    process.join(120)
    process.kill()
    return process.exitcode


@pytest.mark.parametrize("shard_size", ["5GB", "200KB"], ids=["one file", "shards"])
def test_the_folder_that_the_model_came_from(tmp_path, monkeypatch, shard_size):
    build().save_pretrained(tmp_path, max_shard_size=shard_size)
    (tmp_path / ".git").mkdir()
    assert_refused(qat.prepare(load(tmp_path), "w4a16"), tmp_path, monkeypatch)


def test_a_trainers_checkpoint(tmp_path, monkeypatch):
    rows = [{"input_ids": row, "labels": row} for row in tokens()]
    options = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(prepared(), options, train_dataset=rows)
    trainer.train()
    qat.export(trainer, tmp_path)  # which has only checkpoints in folders of their own
    assert_refused(trainer, tmp_path / "checkpoint-1", monkeypatch)


def test_the_folder_of_a_model_of_diffusers(tmp_path, monkeypatch):
    (model := sd3()[0]).save_pretrained(tmp_path)
    assert_refused(qat.prepare(model, "w4a16"), tmp_path, monkeypatch)


def test_the_folder_of_a_sentence_transformer(tmp_path, monkeypatch):
    (model := sentence_transformer(tmp_path / "bert")).save(str(tmp_path / "saved"))
    assert_refused(qat.prepare(model, "w4a16"), tmp_path / "saved", monkeypatch)


@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "model.safetensors",
        "pytorch_model.bin",
        "model_index.json",
        "model.gguf",
        "consolidated.00.pth",
    ],
)
def test_any_trace_of_another_model(tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(prepared(), tmp_path, monkeypatch)


@pytest.mark.parametrize("shard_size", ["5GB", "200KB"], ids=["one file", "shards"])
def test_a_model_that_was_saved_over_an_export(out, monkeypatch, shard_size):
    build().save_pretrained(out, max_shard_size=shard_size)
    assert_refused(prepared(), out, monkeypatch)


def test_bad_folders(tmp_path, monkeypatch):
    (file := tmp_path / "adapter_config.json").touch()
    assert_refused(prepared(), tmp_path, monkeypatch, "holds an adapter")
    for folder, cause in ((file, "is a file"), (file / "a/b", "lies inside a file")):
        with pytest.raises(ValueError, match=rf"folder \S+ {cause}: choose another"):
            qat.export(prepared(), folder)
    with pytest.raises(TypeError, match="folder must be a path"):
        qat.export(prepared(), 3)


def test_an_earlier_export_leaves_nothing_behind(out, monkeypatch):
    (out / "more").mkdir()
    (out / "more/config.json").write_text("mine too")
    with monkeypatch.context() as in_shards:
        in_shards.setattr(qat.exporting.shards, "_SHARD_BYTES", 30_000)
        qat.export(model := prepared("nvfp4a16", "mixture"), out)
    assert len(list(out.glob("model-*"))) > 3 and len(list(out.glob("*.index.json"))) == 2
    assert_holds(out, model)
    qat.export(model := prepared(), out)
    assert_holds(out, model)
    assert contents(out).keys() == FILES | {"notes.txt", "more/config.json"}
    assert len({(out / name).stat().st_mode for name in (*FILES, "notes.txt")}) == 1


def test_a_model_in_a_folder_that_the_export_would_write_to(tmp_path):
    model = qat.prepare(sentence_transformer(tmp_path / "bert"), "w4a16")
    (tmp_path / "out/2_Dense").mkdir(parents=True)
    (tmp_path / "out/2_Dense/model.safetensors").write_text("mine")
    with pytest.raises(ValueError, match=r"did not write \(2_Dense/model"):
        qat.export(model, tmp_path / "out")
    assert contents(tmp_path / "out") == {"2_Dense/model.safetensors": b"mine"}


def test_a_new_tokenizer_does_not_inherit_a_template(out):
    for template in ("{{ messages }}", None):
        (words := tokenizer()).chat_template = template
        qat.export(transformers.pipeline("text-generation", prepared(), tokenizer=words), out)
        assert transformers.AutoTokenizer.from_pretrained(out).chat_template == template


def test_other_writers_are_unaffected(out):
    model, stop, names, inode = prepared(), threading.Event(), [], out.stat().st_ino

    def keep_writing():
        while not stop.wait(0.0005):
            names.append(f"log-{len(names)}")
            (out / names[-1]).touch()

    with (out / "open.log").open("w") as log:
        (writer := threading.Thread(target=keep_writing)).start()
        qat.export(model, out)
        stop.set()
        writer.join()
        log.write("later")
    assert names and set(names) <= set(os.listdir(out)) and out.stat().st_ino == inode
    assert (out / "open.log").read_text() == "later"


def test_the_working_directory(out, monkeypatch):
    monkeypatch.chdir(out)
    qat.export(model := prepared(), ".")
    assert_holds(out, model)
    assert set(os.listdir()) == FILES | {"notes.txt"}


def test_a_file_system_without_links_or_locks_below_a_parent_that_is_closed(out, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(fcntl, "flock", refuse)
    out.parent.chmod(0o555)
    changed = out.parent.stat().st_mtime_ns  # which shows a write that root is allowed
    try:
        qat.export(model := prepared(), out)
    finally:
        out.parent.chmod(0o755)
    assert out.parent.stat().st_mtime_ns == changed
    assert_holds(out, model)


def test_a_mount_point(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs")
    try:
        (tmp_path / "notes.txt").write_text("mine")
        for recipe in ("mxfp4a16", "w4a16"):
            qat.export(model := prepared(recipe), tmp_path)
        assert_holds(tmp_path, model)
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_full_disk_spoils_nothing(out, monkeypatch):
    def fail(*_, **__):
        raise OSError("No space left on device")

    before = contents(out)
    monkeypatch.setattr("safetensors.torch.save_file", fail)
    for target in (out, out.parent / "new/deeper"):
        with pytest.raises(OSError, match="No space"):
            qat.export(prepared(), target)
    assert os.listdir(out.parent) == ["out"] and contents(out) == before


def test_a_kill_at_any_step_leaves_no_mixture_that_loads(tmp_path):
    """Both exports have files of the same names, so a mixture of them would load."""
    old, new = (prepared("nvfp4a16", "mixture") for _ in range(2))
    qat.export(old, template := tmp_path / "template")
    (template / "notes.txt").write_text("mine")
    outcomes = []
    for steps in itertools.count():
        folder = shutil.copytree(template, tmp_path / str(steps))

        def die_on_the_way(folder=folder, steps=steps):
            left = iter(range(steps))

            def counted(function):
                return lambda *a, **k: (
                    os._exit(9) if next(left, None) is None else function(*a, **k)
                )

            os.replace, os.unlink = counted(os.replace), counted(os.unlink)
            qat.export(new, folder)

        code = exit_code(started(die_on_the_way))
        assert code in (0, 9)
        try:
            served = logits(transformers.AutoModelForCausalLM.from_pretrained(folder))
        except OSError:
            outcomes.append("fails")
        else:
            outcomes += [n for n, m in (("old", old), ("new", new)) if served.equal(logits(m))]
        assert len(outcomes) == steps + 1, "a mixture has loaded"
        qat.export(new, folder)
        assert_holds(folder, new)
        if code == 0:
            break
    assert [outcome for outcome, _ in itertools.groupby(outcomes)] == ["old", "fails", "new"]


def test_two_processes_export_at_once(out):
    models = [prepared("nvfp4a16", "mixture"), prepared()]
    workers = [started(lambda m=m: [qat.export(m, out) for _ in range(5)]) for m in models]
    assert [*map(exit_code, workers)] == [0, 0]
    served = logits(load(out))
    (last,) = (model for model in models if served.equal(logits(model)))
    assert_holds(out, last)


def test_an_export_that_starts_while_another_moves_its_files(out, monkeypatch):
    first, second, replace, later = prepared(), prepared("nvfp4a16"), os.replace, []

    def start_another(*paths):
        replace(*paths)
        if not later:
            later.append(threading.Thread(target=qat.export, args=(second, out)))
            later[0].start()
            later[0].join(1)

    monkeypatch.setattr(os, "replace", start_another)
    qat.export(first, out)
    later[0].join()
    assert_holds(out, second)
