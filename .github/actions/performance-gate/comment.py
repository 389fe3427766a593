"""Keeps one comment on a pull request up to date, through GitHub's REST API."""

import json
import os
import urllib.error
import urllib.request
from itertools import count
from typing import TypedDict, cast

_PAGE_SIZE = 100
_TIMEOUT_SECONDS = 30


class User(TypedDict):
    login: str
    type: str


class Comment(TypedDict):
    id: int
    body: str
    html_url: str
    user: User | None


class Comments:
    """Those of one pull request. A refusal raises urllib's HTTPError."""

    def __init__(self, number: str, token: str) -> None:
        self._issues = f"/repos/{os.environ['GITHUB_REPOSITORY']}/issues"
        self._number = number
        self._token = token

    def keep(self, key: str, text: str) -> str:
        """Writes the comment of this key, or rewrites it, and returns its address."""
        marker = f"<!-- paddle-trainers gate {key} -->"
        content = {"body": f"{marker}\n{text}"}
        earlier = self._find(marker)
        if earlier:
            written = self._request("PATCH", f"{self._issues}/comments/{earlier['id']}", content)
        else:
            written = self._request("POST", f"{self._issues}/{self._number}/comments", content)
        return cast(Comment, written)["html_url"]

    def _find(self, marker: str) -> Comment | None:
        """A person's copy of the comment is left alone."""
        login = self._own_login()
        for page in count(1):
            path = f"{self._issues}/{self._number}/comments?per_page={_PAGE_SIZE}&page={page}"
            comments = cast(list[Comment], self._request("GET", path))
            for comment in comments:
                if comment["body"].startswith(marker) and _is_own(comment["user"], login):
                    return comment
            if len(comments) < _PAGE_SIZE:
                break
        return None

    def _own_login(self) -> str | None:
        """None for the token of a workflow or an app, which is no user's."""
        try:
            return cast(User, self._request("GET", "/user"))["login"]
        except urllib.error.HTTPError:
            return None

    def _request(self, method: str, path: str, content: dict[str, str] | None = None) -> object:
        request = urllib.request.Request(
            os.environ["GITHUB_API_URL"] + path,
            data=json.dumps(content).encode() if content else None,
            headers={"Accept": "application/vnd.github+json", "Content-Type": "application/json"},
            method=method,
        )
        request.add_unredirected_header("Authorization", f"Bearer {self._token}")
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return json.load(response)


def _is_own(author: User | None, login: str | None) -> bool:
    if author is None:
        return False
    return author["login"] == login if login else author["type"] == "Bot"
