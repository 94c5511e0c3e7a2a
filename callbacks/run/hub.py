"""Upload an export to the Hugging Face Hub. The token comes from the Hub's own login, and is never stored."""

import shlex
from pathlib import Path

from litpolicy.errors import UsageError, brief, require

from .export_files import WEIGHTS


def check_access(repo_id: str, *, private: bool) -> str:
    """Prove that the upload can work, and return the repository's full name. Only making it proves that."""
    from huggingface_hub import HfApi, get_token

    require(get_token(), "export.repo_id needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi()
    try:
        user = api.whoami()
        repo_id = repo_id if "/" in repo_id else f"{user['name']}/{repo_id}"
        api.create_repo(repo_id, private=private, exist_ok=True)
        api.auth_check(repo_id, write=True)
        is_private = api.model_info(repo_id).private
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UsageError(
            f"export.repo_id: cannot write to {repo_id} ({reason(error)}). Check the name and the token's write access."
        ) from None
    require(
        is_private or not private,
        f"export.repo_id: {repo_id} exists and is public. Choose another name, or set export.private to false.",
    )
    return repo_id


def refuse_public_space(space_id: str) -> None:
    """Refuse a Space that exists and is public: asking for a private one would not change it."""
    from huggingface_hub import HfApi

    api = HfApi()
    try:
        full_name = space_id if "/" in space_id else f"{api.whoami()['name']}/{space_id}"
        is_public = not api.space_info(full_name).private
    except Exception:  # it does not exist yet, or the Hub is out of reach, which is Trackio's to report
        return
    require(
        not is_public,
        f"TrackioLogger: the Space {full_name} exists and is public. Choose another, or set its private to false.",
    )


def upload(folder: Path, repo_id: str) -> None:
    """Send the folder, and remove the weight files of an earlier export that it does not have."""
    from huggingface_hub import HfApi

    message = "Upload a policy trained with litpolicy"
    HfApi().upload_folder(repo_id=repo_id, folder_path=folder, delete_patterns=list(WEIGHTS), commit_message=message)


def upload_command(folder: Path, repo_id: str, *, private: bool) -> str:
    """Write the shell line that uploads the folder."""
    return shlex.join(["hf", "upload", repo_id, str(folder), ".", *(["--private"] if private else [])])


def reason(error: Exception) -> str:
    """Put a client's error in a few words, without the token, should a server have echoed it."""
    from huggingface_hub import get_token

    token = get_token()
    return brief(str(error).replace(token, "***") if token else error, 160) or type(error).__name__
