"""A bucket or folder that files are copied to, through fsspec."""

import glob
import os
import re
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import fsspec

from paddle_trainers.console import notice, printable, progress
from paddle_trainers.errors import UserError
from paddle_trainers.redaction import redact
from paddle_trainers.run_files import MANIFEST
from paddle_trainers.storage import staged

RETRY_WAITS_SECONDS = (1, 4, 15)


class _Store(NamedTuple):
    package: str
    extra: str  # ours, which installs the package
    credentials: str


_S3 = _Store("s3fs", "s3", "Give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile or a role.")
# Without any, gcsfs goes on as an anonymous user, and only the bucket's refusal shows it.
_GCS = _Store("gcsfs", "gcs", "Give credentials in GOOGLE_APPLICATION_CREDENTIALS, or by gcloud's default login.")
_STORES = {"s3": _S3, "gs": _GCS, "gcs": _GCS}
_FORMS = "Use gs://BUCKET/FOLDER, s3://BUCKET/FOLDER or a local path."
_PERMANENT_ERRORS = (PermissionError, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError)


def _parse_address(address: str) -> tuple[str, str]:
    """The scheme and the path. No refusal repeats the address, which may hold a secret."""
    address = address.strip()
    scheme, separator, path = address.partition("://")
    scheme = scheme.lower()
    if not separator:
        lacks_slashes = any(address.lower().startswith(f"{store}:") for store in _STORES)
        if not address or lacks_slashes:
            raise UserError(f"upload_to is empty, or lacks the // after its scheme. {_FORMS}")
        scheme = "file"
        path = address
    if scheme == "file":
        return scheme, os.path.abspath(os.path.expanduser(path))
    if scheme not in _STORES:
        raise UserError(f"upload_to has a scheme that is not supported. {_FORMS}")
    if not re.fullmatch(r"[\w.-]+(/[^?]*)?", path):
        raise UserError(
            f"upload_to must hold a bucket's name and a folder, with no user, password or query. {_FORMS} "
            "Give credentials in the environment, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or GOOGLE_APPLICATION_CREDENTIALS."
        )
    return scheme, path.rstrip("/")


def _is_permanent(error: BaseException) -> bool:
    """s3fs turns a refusal into one of Python's own errors. gcsfs does so only for a missing bucket."""
    lacks_credentials = "Credentials" in type(error).__name__ or getattr(error, "code", None) == 401
    is_refused_by_google = str(error).startswith(("Forbidden: ", "Bad Request: "))
    return isinstance(error, _PERMANENT_ERRORS) or lacks_credentials or is_refused_by_google


def _retry(action: Callable[[], None], failure: str, advice: str) -> None:
    """Tries again after each of the waits, unless that cannot help. `failure` and `advice` make up the message."""
    waits = list(RETRY_WAITS_SECONDS)
    while True:
        try:
            action()
            return
        except Exception as error:  # The stores' libraries share no base class for their errors.
            cause: BaseException = error
            if isinstance(error, UserError) and error.__cause__ is not None:  # `staged` wraps the system's error
                cause = error.__cause__
            if not waits or _is_permanent(cause):
                # A library's message may quote an endpoint's or a proxy's URL, with its password or signature.
                reason = printable(redact(" ".join(str(cause).split()) or type(cause).__name__)).rstrip(".")
                # Without its cause, since a traceback would show the message with its secrets.
                raise UserError(f"{printable(failure)}: {reason}. {advice}") from None
            time.sleep(waits.pop(0))


class Destination:
    """Where uploads go. Construction checks the address and touches nothing."""

    def __init__(self, address: str | os.PathLike[str]) -> None:
        self._scheme, self._root = _parse_address(os.fspath(address))
        self.local_folder = Path(self._root) if self._scheme == "file" else None

    def __str__(self) -> str:
        return printable(self._root if self.local_folder else f"{self._scheme}://{self._root}")

    @cached_property
    def _store(self) -> fsspec.AbstractFileSystem:
        return fsspec.filesystem(self._scheme, skip_instance_cache=True)

    def check(self) -> None:
        """Write and delete a small file, which is all that an upload needs to be allowed."""
        self._check_package()
        name = f".upload-check-{uuid.uuid4().hex}"
        advice = (
            "Check that upload_to names a bucket that exists, or a folder, and that you may write and delete there."
        )
        if self._scheme in _STORES:
            advice += f" {_STORES[self._scheme].credentials}"
        with tempfile.NamedTemporaryFile() as probe:
            _retry(partial(self._put, Path(probe.name), name), f"Cannot write to {self}", advice)
        _retry(partial(self._delete, name), f"Cannot delete {name} from {self}", advice)
        if self._scheme == "s3":
            _retry(partial(self._check_parts, name), f"Cannot upload a file in parts to {self}", advice)

    def _check_parts(self, name: str) -> None:
        """S3 gets a large file in parts, and bills those of a failed upload until it is aborted."""
        bucket, key, _ = self._store.split_path(f"{self._root}/{name}")
        upload = self._store.call_s3("create_multipart_upload", Bucket=bucket, Key=key)
        try:
            self._store.abort_mpu(bucket, key, upload["UploadId"])
        except PermissionError:
            notice(
                f"You lack the right s3:AbortMultipartUpload in {self}. A failed upload of a large file is then not "
                "tried again, and its parts are billed until a lifecycle rule removes them."
            )

    def has_same_file(self, folder: Path, name: Path) -> bool:
        """Whether the copy of a small file is known to equal the one in `folder`."""
        return (folder / name).is_file() and self.read(name.as_posix()) == (folder / name).read_bytes()

    def read(self, name: str) -> bytes | None:
        """A small file. None if it is absent, or not ours to read."""
        try:
            return self._store.cat_file(f"{self._root}/{name}")
        except Exception:  # The stores' libraries share no base class for their errors.
            return None

    def glob(self, pattern: str) -> list[str]:
        """The names that match, as far as the destination is ours to list."""
        try:
            found = self._store.glob(f"{glob.escape(self._root)}/{pattern}")
        except Exception:
            return []
        return [name.removeprefix(f"{self._root}/") for name in found]

    def copy(self, folder: Path, names: Sequence[Path], outdated: Sequence[str] = ()) -> None:
        """Copy files, named relative to `folder`, and delete the `outdated` ones that the destination has.

        A manifest vouches for its folder, so old manifests are deleted first and new ones go last, innermost first.
        """
        manifests = [name for name in names if name.name == MANIFEST]
        manifests.sort(key=lambda name: len(name.parts), reverse=True)
        others = [name for name in names if name.name != MANIFEST]
        advice = f"The files in {printable(str(folder))} are kept. Once the cause is fixed, run the command again."

        for old in [*(name.as_posix() for name in reversed(manifests)), *outdated]:
            _retry(partial(self._delete, old), f"Cannot replace {old} in {self}", advice)
        with progress("upload", len(names), "file") as bar:
            for name in others + manifests:
                put = partial(self._put, folder / name, name.as_posix())
                _retry(put, f"Cannot upload {name} to {self}", advice)
                bar.update()

    def _check_package(self) -> None:
        if self._scheme not in _STORES:
            return
        package, extra, _ = _STORES[self._scheme]
        try:
            import_module(package)
        except ImportError as error:
            raise UserError(
                f"Uploading to {self} needs {package} ({error}). Install the [{extra}] extra of paddle-trainers, "
                f"or run: pip install {package}=={fsspec.__version__}"
            ) from error

    def _put(self, source: Path, name: str) -> None:
        if self.local_folder is None:
            self._store.put_file(str(source), f"{self._root}/{name}")
        else:
            # An object in a bucket appears whole or not at all. Make a file do the same.
            with staged(self.local_folder / name) as staging_path:
                self._store.put_file(str(source), str(staging_path))

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._store.rm_file(f"{self._root}/{name}")
