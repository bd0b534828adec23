"""Keeping the server's paths out of the errors that clients get."""

import os
import re
from collections.abc import Iterator

from ctx2lora.serve.settings import Access

# Other libraries' messages name folders that we were never told of, such as temporary ones.
_FOLDERS = re.compile(r"""(?<![^\s'"(=])/(?:[^\s/'"]+/)+(?=[^\s/'"])""")


def without_paths(message: str, access: Access, public_name: str) -> str:
    """A file keeps its own name, which the adapter's owner needs in order to mend it."""
    for folder in sorted(set(_private_folders(access, public_name)), key=len, reverse=True):
        if folder not in ("", ".", "/"):
            message = re.sub(rf"""(?<![^\s'"(=]){re.escape(folder)}/""", "", message)
    return _FOLDERS.sub("", message)


def _private_folders(access: Access, public_name: str) -> Iterator[str]:
    """Yields the server's folders, both as they were typed and as they resolve now."""
    for root in filter(None, (access.adapter_dir, access.adapter_root)):
        yield from (os.path.realpath(root), os.path.dirname(os.path.realpath(root)))
    for given in access.private_paths:
        if given != public_name:
            path = os.path.expanduser(given)
            forms = os.path.normpath(given), given.rstrip("/"), os.path.abspath(path)
            yield from map(os.path.dirname, (*forms, os.path.realpath(path)))
