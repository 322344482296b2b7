"""The Hugging Face Hub: names such as hf://USER/NAME, downloads and uploads.

Only this file talks to the Hub. It imports the client late, since most commands never need it.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from dt_cnt.errors import UserError

PREFIX = re.compile(r"hf:[/\\]+")  # pathlib turns the two slashes into one
NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?", re.ASCII)
LOG_IN = "log in with `hf auth login`"


def is_remote(source: str | Path) -> bool:
    return bool(PREFIX.match(str(source)))


def source_name(source: Path) -> str:
    """Return a local path as it is, and a name on the Hub with both of its slashes."""
    return PREFIX.sub("hf://", source.as_posix(), 1) if is_remote(source) else str(source)


def parse(source: str | Path) -> tuple[str, str | None]:
    """Return the repository and the revision of [hf://]USER/NAME[@REVISION]."""
    name = PREFIX.sub("", Path(source).as_posix(), 1)
    if not (match := NAME.fullmatch(name)):
        raise UserError(f"A model on the Hub is named USER/NAME, not {name!r}.")
    return match["repo"], match["revision"]


def _reason(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def download(source: str | Path, *names: str) -> Path | None:
    """Return the cached copy of the first of these files that a repository has, if it has any."""
    from huggingface_hub import errors, hf_hub_download

    (repo, revision), unreachable = parse(source), False
    for name in names:
        try:
            return Path(hf_hub_download(repo, name, revision=revision))
        except errors.EntryNotFoundError as error:
            unreachable |= isinstance(error, errors.LocalEntryNotFoundError)
        except errors.RevisionNotFoundError:
            raise UserError(f"hf://{repo} has no branch, tag or commit {revision}.") from None
        except errors.RepositoryNotFoundError:
            raise UserError(
                f"The Hub has no model {repo} that you may read. Check the name, and if the model "
                f"is private or gated, {LOG_IN}."
            ) from None
        except Exception as error:  # the client passes on those of its HTTP and Xet libraries
            raise UserError(f"Cannot download hf://{repo}: {_reason(error)}.") from None
    if unreachable:
        raise UserError(
            f"The Hub cannot be reached, and the cache has no {names[0]} of {repo}. Check the "
            "connection, and that HF_HUB_OFFLINE is not set."
        )
    return None


def upload(folder: Path, repo: str, public: bool, replacing: Iterable[str]) -> str:
    """Commit a folder's files, creating the repository if need be. Return its address.

    Files named in `replacing` that the folder lacks are deleted, as they are another model's.
    """
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        address = api.create_repo(repo, private=not public, exist_ok=True)
        api.upload_folder(
            repo_id=repo,
            folder_path=folder,
            commit_message="Upload a dt-cnt policy",
            delete_patterns=list(replacing),
        )
    except Exception as error:  # as in `download`
        status = getattr(getattr(error, "response", None), "status_code", None)
        refused = f"The Hub refused. Check the name, and {LOG_IN} and a token that may write to it"
        reason = refused if status in (401, 403) else _reason(error)
        raise UserError(f"Cannot push to {repo}: {reason}.") from None
    return str(address)
