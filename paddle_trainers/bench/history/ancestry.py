"""Where a result's commits stand among those that a history knows."""

from collections.abc import Sequence
from pathlib import Path

from paddle_trainers.bench.git import first_parents, run_git
from paddle_trainers.bench.history.entries import Ancestor, Result

_MAX_ANCESTORS = 2000


def with_ancestry(result: Result, known: Sequence[Result]) -> Result:
    """Adds what the working folder's repository can tell, so that reading the history needs no repository."""
    if result.base is None or not result.base.commit:
        return result
    tree = None
    if result.links_commits:
        tree = run_git(Path(), "rev-parse", "--verify", "--end-of-options", f"{result.candidate.commit}^{{tree}}")
    earlier = [other for other in known if other.series == result.series]
    return result.model_copy(update={"tree": tree, "follows": _nearest_known(result.base.commit, earlier)})


def _nearest_known(base: str, earlier: Sequence[Result]) -> Ancestor | None:
    linked = [result for result in earlier if result.links_commits]
    candidates = {result.candidate.commit for result in linked}
    if base in candidates:
        return None
    bases = {result.base.commit for result in earlier if result.base}
    commit_with_tree = {result.tree: result.candidate.commit for result in linked}
    for distance, (commit, tree) in enumerate(first_parents(Path(), base, _MAX_ANCESTORS)):
        same_files = commit if commit in candidates else commit_with_tree.get(tree)
        if same_files:
            return Ancestor(commit=same_files, distance=distance)
        if commit in bases and commit != base:
            return Ancestor(commit=commit, distance=distance)
    return None
