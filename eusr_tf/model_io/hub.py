"""Downloads a model that is named as hf://OWNER/REPOSITORY[@REVISION]/FILE."""

import posixpath
import re
from pathlib import Path
from typing import Any

from eusr_tf.errors import EusrError
from eusr_tf.model_io.external_files import SUFFIXES, list_companion_names
from eusr_tf.model_io.extras import get_first_line
from eusr_tf.storage.downloads import is_offline

_PREFIX = re.compile(r"hf:[/\\]+")  # `Path` turns the two slashes into one separator.
_MODEL_SUFFIXES = (".npz", ".keras", *SUFFIXES)


def is_hub_uri(model: str | Path) -> bool:
    return bool(_PREFIX.match(str(model)))


def fetch_hub_model(model: str | Path, flag: str) -> Path:
    """Return the path of `model` in the Hugging Face cache, with its companion files beside it.

    With EUSR_OFFLINE, or if the hub is unreachable, the cached revision is used.
    """
    import huggingface_hub

    text = _PREFIX.sub("hf://", Path(model).as_posix(), count=1)
    try:
        uri = huggingface_hub.parse_hf_uri(text)
        if not uri.path_in_repo.lower().endswith(_MODEL_SUFFIXES):
            raise ValueError(f"the file name must end in one of {', '.join(_MODEL_SUFFIXES)}")
    except ValueError as error:
        raise EusrError(
            f"{flag}: {text} is invalid ({get_first_line(error)}). Write hf://OWNER/REPOSITORY/FILE."
        ) from error

    def download_file(name: str) -> Path:
        options: dict[str, Any] = {"repo_type": uri.type, "revision": uri.revision}
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    uri.id, name, local_files_only=is_offline(), **options
                )
            )
        except Exception as error:  # The hub's HTTP clients have no common base class.
            reason = "EUSR_OFFLINE is set" if is_offline() else get_first_line(error)
            raise EusrError(
                f"{flag}: cannot fetch {name} from {uri.id} on Hugging Face ({reason}). Check the "
                "name and the connection. A private repository needs `hf auth login`."
            ) from error

    path = download_file(uri.path_in_repo)
    for name in list_companion_names(path):
        download_file(posixpath.join(posixpath.dirname(uri.path_in_repo), name))
    return path
