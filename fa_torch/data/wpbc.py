"""Find or download the Wisconsin prognostic breast cancer file (Wolberg, Street and Mangasarian, 1995)."""

import hashlib
import os
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from platformdirs import user_cache_path

from fa_torch.errors import UserError
from fa_torch.storage.files import write_text

URL = "https://archive.ics.uci.edu/ml/machine-learning-databases/breast-cancer-wisconsin/wpbc.data"
SHA256 = "2c5c3e139f1ce4c25c62cd12ac14c0f844fb2b7b5905096eca1c5ff2b46b685c"  # Of its lines joined by \n.
_MOST_BYTES = 1_000_000


def _is_right(content: bytes) -> bool:
    return hashlib.sha256(b"\n".join(content.split())).hexdigest() == SHA256


def fetch() -> str:
    """The file's text: from the folder FA_TORCH_DATA or a folder in it, the user's cache, or else UCI."""
    content: bytes
    chosen = os.environ.get("FA_TORCH_DATA")
    folder = Path(chosen).expanduser() if chosen else None
    for path in [*folder.glob("wpbc.data"), *sorted(folder.glob("*/wpbc.data"))] if folder else ():
        if not _is_right(content := path.read_bytes()):
            raise UserError(f"{path} is not UCI's wpbc.data: its checksum differs. Replace it with {URL}")
        return content.decode()
    cached = user_cache_path("fa_torch") / "wpbc.data"
    if cached.is_file() and _is_right(content := cached.read_bytes()):
        return content.decode()
    where = f"in {folder}, the folder" if folder else "in a folder, and set that folder as the variable"
    advice = f"Get wpbc.data from {URL} and put it {where} FA_TORCH_DATA."
    try:
        with urlopen(URL, timeout=30) as response:
            content = bytes(response.read(_MOST_BYTES))
    except (OSError, HTTPException) as error:
        raise UserError(f"wpbc could not be downloaded ({error}). {advice}") from None
    if not _is_right(content):
        raise UserError(f"the downloaded wpbc.data has the wrong checksum. {advice}")
    with suppress(OSError):  # Without a writable cache, it is downloaded each time.
        write_text(cached, content.decode())
    return content.decode()
