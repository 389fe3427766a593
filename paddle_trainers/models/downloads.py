"""Fetches a model from the Hugging Face Hub into that library's cache, asking the Hub no more than it must.

`snapshot_download` asks on every call, with no timeout, and follows the branch. So this asks once for a commit's list
of files, keeps that, and downloads by commit.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.errors import GatedRepoError, OfflineModeIsEnabled, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import filter_repo_objects

from paddle_trainers.console import notice
from paddle_trainers.errors import UserError
from paddle_trainers.home import needs_stand_in
from paddle_trainers.storage import cache_folder, read_json_object, write_json, write_text

Result = TypeVar("Result")

TIMEOUT = 10  # seconds, for an answer that is needed
TIMEOUT_IF_CACHED = 3
RETRY_WAITS = (1, 2, 4)  # seconds, unless the Hub names them
_LONGEST_WAIT = 60
_DEFAULT_BRANCH = "main"

_SMALL_FILES = ["*.json", "*.model", "*.jinja", "merges.txt", "vocab.txt"]
_SAFETENSORS = [f"{start}*.safetensors" for start in ("model", "peft_model", "adapter", "fusion-", "head")]
_PDPARAMS = ["model_state*.pdparams", "lora_model_state.pdparams"]
# Of the subfolders only numbered ones count: sentence-transformers keeps its pooling in 1_Pooling.
_OTHER_SUBFOLDERS = "[!0-9]*/*"

# What each branch or tag stood for when this process first asked, so that all its files come from one commit.
_asked: dict[tuple[Path, str], str] = {}


class Repository:
    """`hint` is added to the message if there is no such model."""

    def __init__(self, name: str, hint: str = "") -> None:
        self.name = name
        self.hint = hint
        self.cache = _cache_of(name)

    def cached_commit(self, revision: str = _DEFAULT_BRANCH) -> str | None:
        reference = self.cache / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        return commit if REGEX_COMMIT_HASH.match(commit) and self._snapshot(commit).is_dir() else None

    def cached_folder(self, revision: str | None) -> Path | None:
        """If the cache has the model with its weights. The Hub is not asked."""
        commit = self.cached_commit(revision or _DEFAULT_BRANCH)
        return self._snapshot(commit) if commit and self._looks_whole(self._snapshot(commit), weights=True) else None

    def folder(self, revision: str | None, *, weights: bool) -> Path:
        try:
            return self._fetch(revision, weights)
        except UserError:
            raise
        except (OSError, ValueError) as error:
            raise self._explained(error, revision) from error

    def _fetch(self, revision: str | None, weights: bool) -> Path:
        branch = revision or _DEFAULT_BRANCH
        cached = self.cached_commit(branch)
        commit = cached if cached and revision in (None, cached) else self._newest_commit(branch, cached)
        snapshot = self._snapshot(commit)

        files = self._files(commit, may_fail=self._looks_whole(snapshot, weights))
        missing = [file for file in self._wanted(files, weights) if not (snapshot / file).exists()]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(partial(self._download, commit), missing))
        self._move_branches(commit, has_weights=weights)
        return snapshot

    def _move_branches(self, commit: str, *, has_weights: bool) -> None:
        """Those that were found to stand for this commit, which a run then fetches by its hash.

        A branch moves on only with its weights, so that those in the cache stay within reach offline.
        """
        for (cache, branch), found in list(_asked.items()):
            if cache != self.cache or found != commit:
                continue
            cached = self.cached_commit(branch)
            if cached != commit and (has_weights or cached is None):
                write_text(self.cache / "refs" / branch, commit)

    def _snapshot(self, commit: str) -> Path:
        return self.cache / "snapshots" / commit

    def _listing(self, commit: str) -> Path:
        return cache_folder("hub") / self.cache.name / f"{commit}.json"

    def _newest_commit(self, branch: str, cached: str | None) -> str:
        if (self.cache, branch) not in _asked:
            try:
                _asked[self.cache, branch] = self._ask(branch, patiently=cached is None)
            except OSError as error:
                if cached is None:
                    raise
                if not isinstance(error, OfflineModeIsEnabled):
                    notice(f"The Hub gave no answer for {self.name}@{branch}, so the cached commit is used: {cached}.")
                _asked[self.cache, branch] = cached
        return _asked[self.cache, branch]

    def _files(self, commit: str, *, may_fail: bool) -> list[str]:
        """The commit's. With `may_fail`, none if the Hub does not answer at once: the cache then has to do."""
        if not self._listing(commit).exists():
            if may_fail and (self.cache, commit) in _asked:
                return []
            try:
                self._ask(commit, patiently=not may_fail)
            except OSError:
                if not may_fail:
                    raise
                _asked[self.cache, commit] = commit
                return []
        return read_json_object(self._listing(commit))["files"]

    def _ask(self, revision: str, *, patiently: bool) -> str:
        """Returns the revision's commit, and keeps its list of files."""
        ask = partial(HfApi().model_info, self.name, revision=revision)
        info = _with_retries(partial(ask, timeout=TIMEOUT)) if patiently else ask(timeout=TIMEOUT_IF_CACHED)
        if not REGEX_COMMIT_HASH.match(info.sha or ""):
            raise OSError(f"it names no commit for {revision}")
        assert info.sha is not None
        write_json(self._listing(info.sha), {"files": [file.rfilename for file in info.siblings or []]})
        return info.sha

    def _looks_whole(self, snapshot: Path, weights: bool) -> bool:
        """For a snapshot that another program has fetched."""
        patterns = _SAFETENSORS + _PDPARAMS if weights else _SMALL_FILES
        return any(any(snapshot.glob(pattern)) for pattern in patterns)

    def _wanted(self, files: list[str], weights: bool) -> list[str]:
        def matching(patterns: list[str]) -> list[str]:
            return list(filter_repo_objects(files, allow_patterns=patterns, ignore_patterns=_OTHER_SUBFOLDERS))

        if not weights:
            return matching(_SMALL_FILES)
        weight_files = matching(_SAFETENSORS) or matching(_PDPARAMS)
        if not weight_files and matching(["*.bin"]):
            raise UserError(
                f"{self.name} has its weights only in PyTorch's .bin files, which are pickles and are not read. Save "
                "it as safetensors with transformers, or name a revision that has those, such as refs/pr/1."
            )
        return matching(_SMALL_FILES) + weight_files

    def _download(self, commit: str, file: str) -> None:
        download = partial(hf_hub_download, self.name, file, revision=commit, cache_dir=self.cache.parent)
        _with_retries(partial(download, etag_timeout=TIMEOUT))

    def _explained(self, error: Exception, revision: str | None) -> UserError:
        cause = _root_cause(error)
        status = _status(cause)
        reason = getattr(cause, "server_message", None) or str(cause).strip().partition("\n")[0]
        if isinstance(cause, GatedRepoError) and status == 403:
            advice = f"It is gated. Accept its licence at {constants.ENDPOINT}/{self.name}, as the owner of your token."
        elif isinstance(cause, GatedRepoError):
            advice = f"It is gated. Accept its licence at {constants.ENDPOINT}/{self.name}, and set HF_TOKEN."
        elif isinstance(cause, RevisionNotFoundError):
            missing = f"the revision {revision!r}" if revision else "the commit that is in the cache"
            advice = f"It does not have {missing}. Set revision to one of its branches, tags or commits, such as main."
        elif isinstance(cause, RepositoryNotFoundError):
            advice = f"Check the name; a private model needs HF_TOKEN.{self.hint}"
        elif isinstance(cause, OfflineModeIsEnabled):
            advice = f"It is not whole in the cache. Unset HF_HUB_OFFLINE for one run.{self.hint}"
        elif isinstance(cause, OSError) and cause.filename:
            advice = "Set HF_HOME to a folder that can be written and has room."
        elif status == 429:
            advice = "The Hub limits your requests. Wait some minutes, or set HF_TOKEN, which raises the limit."
        else:
            advice = f"Check the name and the network.{self.hint}"
        return UserError(
            f"The model {self.name!r} is not a folder here, and could not be fetched from the Hugging Face Hub "
            f"({reason}). {advice}"
        )


def _cache_of(name: str) -> Path:
    """A model's folder. A cache that cannot be written still serves the models that it has."""
    usual = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=name, repo_type="model")
    if usual.is_dir() or not needs_stand_in(usual):
        return usual
    os.environ.setdefault("HF_XET_CACHE", str(cache_folder("xet")))  # the scratch space of large downloads
    return cache_folder("models") / usual.name


def _with_retries(call: Callable[[], Result]) -> Result:
    """Tries again after a timeout, a broken connection, a rate limit or a server's fault."""
    for wait in RETRY_WAITS:
        try:
            return call()
        except OSError as error:
            cause = _root_cause(error)
            if not _may_pass(cause):
                raise
            named_wait = getattr(getattr(cause, "response", None), "headers", {}).get("Retry-After", "")
            time.sleep(min(int(named_wait), _LONGEST_WAIT) if named_wait.isdecimal() else wait)
    return call()


def _root_cause(error: BaseException) -> BaseException:
    """A download wraps the Hub's answer in an error about the cache."""
    return (error.__cause__ or error) if isinstance(error, FileNotFoundError) else error


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(error: BaseException) -> bool:
    status = _status(error)
    if status is not None:
        return status == 429 or status >= 500
    return hasattr(error, "request")  # which the errors of `requests` have, and those of the disk do not
