import os
import socket
import sys
import traceback
import uuid
from pathlib import Path
from unittest import mock

import boto3
import pytest
from fsspec.implementations.local import LocalFileSystem
from moto.s3.exceptions import S3AccessDeniedError
from moto.s3.models import S3Backend
from moto.server import ThreadedMotoServer

from paddle_trainers.callbacks import destination
from paddle_trainers.callbacks.uploader import UploaderCallback
from paddle_trainers.errors import UserError
from paddle_trainers.framework import paddle

EVENT = (None, None, None)
RESULTS = {
    "all_results.json": b"{}",
    "manifest.json": b"final",
    "model.safetensors": bytes(range(256)) * 100,
    "tokenizer/manifest.json": b"inner",
    "tokenizer/词表 [1]; $(x) *.txt": b"words",
}
HIDDEN = {".lock": b"", ".checkpoint-9.ab.partial/model.safetensors": b"half", "tokenizer/.x.partial": b"half"}


def checkpoint(step, run="a"):
    return {f"checkpoint-{step}/{name}": f"{run}{step}".encode() for name in ("manifest.json", "model.safetensors")}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def run(tmp_path):
    write(tmp_path / "run", RESULTS | HIDDEN | checkpoint(2))
    return tmp_path / "run"


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(autouse=True)
def only_the_emulator(endpoint, monkeypatch):
    """Made-up credentials, no proxy, no metadata lookup, and none of the developer's own settings."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    settings = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("fsspec.config.conf", {})
    monkeypatch.setattr(destination, "RETRY_WAITS_SECONDS", (0, 0, 0))


@pytest.fixture
def bucket(endpoint, only_the_emulator):
    return boto3.Session().resource("s3", endpoint_url=endpoint).create_bucket(Bucket=uuid.uuid4().hex)


@pytest.fixture(params=["s3", "local"])
def target(request, tmp_path):
    """An address, and a function that reads what lies there."""
    if request.param == "local":
        return tmp_path / "new/copy", lambda: read(tmp_path / "new/copy")
    bucket = request.getfixturevalue("bucket")
    return f"s3://{bucket.name}/me@work/", lambda: {
        item.key.removeprefix("me@work/"): item.get()["Body"].read() for item in bucket.objects.all()
    }


@pytest.fixture
def puts(run, monkeypatch):
    """Lists each attempt to copy a file of the run to a folder; `errors[name]` are raised first, after a half write."""

    class Attempts(list):
        errors = {}

    attempts = Attempts()
    real = LocalFileSystem.put_file

    def put_file(self, source, target):
        if Path(source).is_relative_to(run):
            attempts.append(Path(source).relative_to(run).as_posix())
            errors = attempts.errors.get(attempts[-1])
            if errors:
                Path(target).write_bytes(b"half")
                raise errors.pop()
        real(self, source, target)

    monkeypatch.setattr(LocalFileSystem, "put_file", put_file)
    return attempts


def test_results_go_at_the_end_without_checkpoints_or_hidden_files(run, target, capsys):
    address, uploaded = target
    uploader = UploaderCallback(address, run)
    uploader.on_train_begin(*EVENT)
    uploader.on_save(*EVENT)
    assert uploaded() == {}
    uploader.on_train_end(*EVENT)
    assert uploaded() == RESULTS
    assert capsys.readouterr().out == f"Uploaded the results to {str(address).rstrip('/')}\n"


def test_checkpoints_go_as_they_are_saved_and_results_when_asked(run, target):
    address, uploaded = target
    uploader = UploaderCallback(address, run, checkpoints=True, at_train_end=False)
    uploader.on_save(*EVENT)
    uploader.on_train_end(*EVENT)
    assert uploaded() == checkpoint(2)
    write(run, checkpoint(10))
    uploader.upload_results()
    assert uploaded() == RESULTS | checkpoint(2) | checkpoint(10)


def test_a_new_process_sends_only_the_checkpoints_that_differ(run, target, capsys):
    address, uploaded = target
    write(run, checkpoint(4))
    UploaderCallback(address, run, checkpoints=True).on_save(*EVENT)
    capsys.readouterr()
    write(run, checkpoint(4, run="b") | checkpoint(10))
    UploaderCallback(address, run, checkpoints=True).on_save(*EVENT)
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()] == ["checkpoint-10", "checkpoint-4"]
    assert uploaded() == checkpoint(2) | checkpoint(4, run="b") | checkpoint(10)


def test_manifests_go_last(run, tmp_path, puts):
    UploaderCallback(f"file://{tmp_path}/copy", run, checkpoints=True).upload_results()
    assert puts[:2] == ["checkpoint-2/model.safetensors", "checkpoint-2/manifest.json"]
    assert puts[-2:] == ["tokenizer/manifest.json", "manifest.json"]


def test_a_passing_failure_is_retried(run, tmp_path, puts):
    puts.errors["model.safetensors"] = [ConnectionResetError("reset")] * 3
    UploaderCallback(tmp_path / "copy", run).upload_results()
    assert puts.count("model.safetensors") == 4
    assert read(tmp_path / "copy") == RESULTS


@pytest.mark.parametrize(("error", "attempts"), [(TimeoutError("no answer"), 4), (PermissionError("no right"), 1)])
def test_a_lasting_failure_keeps_local_files_and_leaves_no_manifest(run, tmp_path, puts, error, attempts):
    write(tmp_path / "copy", {"manifest.json": b"older", "model.safetensors": b"older"})
    before = read(run)
    puts.errors["model.safetensors"] = [error] * 9
    with pytest.raises(UserError, match=f"Cannot upload model.safetensors to .*: {error}. The files in .* are kept"):
        UploaderCallback(tmp_path / "copy", run).upload_results()
    assert puts.count("model.safetensors") == attempts
    assert read(run) == before
    assert read(tmp_path / "copy") == {"all_results.json": b"{}", "model.safetensors": b"older"}


def test_a_missing_bucket_is_found_before_training_and_not_created(run, bucket):
    with pytest.raises(UserError, match="Cannot write to s3://absent/run: .*does not exist"):
        UploaderCallback("s3://absent/run", run).on_train_begin(*EVENT)
    assert "absent" not in [item["Name"] for item in bucket.meta.client.list_buckets()["Buckets"]]


def test_a_bucket_that_goes_away_fails_the_upload(run, bucket):
    uploader = UploaderCallback(f"s3://{bucket.name}", run)
    uploader.check()
    bucket.delete()
    with pytest.raises(UserError, match="does not exist.* are kept"):
        uploader.on_train_end(*EVENT)


def test_the_check_leaves_no_unfinished_upload_and_names_a_missing_right_to_abort(run, bucket, monkeypatch, capsys):
    UploaderCallback(f"s3://{bucket.name}/run", run).check()
    assert list(bucket.multipart_uploads.all()) == [] and capsys.readouterr().err == ""

    def deny(*_, **__):
        raise S3AccessDeniedError

    monkeypatch.setattr(S3Backend, "abort_multipart_upload", deny)
    UploaderCallback(f"s3://{bucket.name}/run", run).check()
    assert "s3:AbortMultipartUpload" in capsys.readouterr().err


class HttpError(Exception):
    """As gcsfs has it."""

    def __init__(self, message, code):
        super().__init__(f"{message}, {code}")
        self.code = code


@pytest.mark.parametrize(
    ("error", "attempts"),
    [
        (OSError("Forbidden: b/bucket/o\nme@example.invalid does not have storage.objects.create access"), 1),
        (HttpError("Anonymous caller does not have storage.objects.create access", 401), 1),
        (ValueError("Bad Request: b/bucket/o\ninvalid bucket name"), 1),
        (HttpError("Backend Error", 503), 4),
    ],
)
def test_googles_refusals_are_not_retried(run, monkeypatch, error, attempts):
    store = mock.Mock(**{"put_file.side_effect": error})
    monkeypatch.setitem(sys.modules, "gcsfs", mock.Mock())
    monkeypatch.setattr("fsspec.filesystem", lambda *_, **__: store)
    with pytest.raises(UserError, match="Cannot write to gs://bucket/run: .*GOOGLE_APPLICATION_CREDENTIALS"):
        UploaderCallback("gs://bucket/run", run).check()
    assert store.put_file.call_count == attempts


def test_missing_credentials_are_named(run, bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(UserError, match="Unable to locate credentials"):
        UploaderCallback(f"s3://{bucket.name}", run).check()


def test_a_file_in_place_of_the_folder_is_found_before_training(run, tmp_path):
    (tmp_path / "copy").touch()
    with pytest.raises(UserError, match="Cannot write to"):
        UploaderCallback(tmp_path / "copy", run).check()


@pytest.mark.parametrize(("scheme", "package", "extra"), [("s3", "s3fs", "s3"), ("gs", "gcsfs", "gcs")])
def test_a_missing_package_says_what_to_install(run, monkeypatch, scheme, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match=rf"\[{extra}\] extra.*pip install {package}"):
        UploaderCallback(f"{scheme}://bucket/run", run).check()


@pytest.mark.parametrize(
    "address",
    [
        "s3://key:hunter2@bucket/run",
        "s3://key:hunter2/more@bucket/run",
        "gs://bucket/run?token=hunter2",
        "ftp://me:hunter2@127.0.0.1/run",
        "simplecache::s3://key:hunter2@bucket",
        "s3:/key:hunter2@bucket",
        "s3://",
        "",
    ],
)
def test_a_bad_address_is_refused_and_not_repeated(run, address):
    with pytest.raises(UserError, match="upload_to") as caught:
        UploaderCallback(address, run)
    assert "hunter2" not in str(caught.value)


def test_an_endpoint_that_refuses_is_named(run, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        with pytest.raises(UserError, match=address):
            UploaderCallback("s3://bucket/run", run).check()


def test_secrets_in_a_librarys_message_are_hidden(run, tmp_path, puts):
    puts.errors["model.safetensors"] = [RuntimeError("No answer from http://me:hunter2@127.0.0.1/a?sig=hunter2")] * 4
    with pytest.raises(UserError, match="No answer from .*127.0.0.1/a") as caught:
        UploaderCallback(tmp_path / "copy", run).upload_results()
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("name", ["run", "run/backup", "link/backup"])
def test_a_folder_inside_the_run_is_refused(run, tmp_path, name):
    (tmp_path / "link").symlink_to(run)
    with pytest.raises(UserError, match="Choose a folder outside"):
        UploaderCallback(tmp_path / name, run)


def test_an_empty_run_is_not_reported_as_uploaded(tmp_path):
    with pytest.raises(UserError, match="nothing to upload"):
        UploaderCallback(tmp_path / "copy", tmp_path / "typo").upload_results()


def test_a_link_to_a_folder_is_not_followed(run, tmp_path, capsys):
    (run / "loop").symlink_to(run)
    UploaderCallback(tmp_path / "copy", run).upload_results()
    assert read(tmp_path / "copy") == RESULTS
    assert "loop is not uploaded" in capsys.readouterr().err


def test_other_ranks_do_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    uploader = UploaderCallback(tmp_path / "copy", run, checkpoints=True)
    for event in (uploader.on_train_begin, uploader.on_save, uploader.on_train_end):
        event(*EVENT)
    assert not (tmp_path / "copy").exists()


@pytest.mark.filterwarnings("ignore")
def test_paddlenlps_own_trainer_drives_it(tmp_path):
    from paddlenlp.trainer import Trainer, TrainingArguments

    class Model(paddle.nn.Linear):
        def forward(self, x):
            return (super().forward(x).square().mean(),)

    run = tmp_path / "run"
    args = TrainingArguments(str(run), device="cpu", max_steps=2, save_steps=1, report_to=["none"], disable_tqdm=True)
    uploader = UploaderCallback(tmp_path / "copy", run, checkpoints=True)
    Trainer(Model(2, 1), args=args, train_dataset=[{"x": [1.0, 2.0]}] * 16, callbacks=[uploader]).train()
    assert {path.name for path in (tmp_path / "copy").iterdir()} == {"checkpoint-1", "checkpoint-2"}
    assert read(tmp_path / "copy") == read(run)
