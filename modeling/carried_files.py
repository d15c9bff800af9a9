"""Takes the files that a run does not train from its starting model into the models that it writes."""

import filecmp
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from trainyard.run_folder import EXPORT_KIT

_NETWORK_SUFFIXES = (".pt", ".onnx", ".safetensors", ".pdz", ".pdparams")
_REWRITTEN = ("spk2info.pt", "codec.safetensors")  # Upstream's runtime, too, saves voices in place.


def carry_files(source: Path, target: Path, patterns: Iterable[str]) -> None:
    """A run stores each network once: in its export kit, to which the models beside the kit have hard links.

    Nothing is linked to `source`, since a write through that link would change the user's model or the hub's cache.
    """
    for path in (path for pattern in patterns for path in source.glob(pattern) if path.is_file()):
        name = path.relative_to(source)
        carried = target / name
        carried.parent.mkdir(exist_ok=True)
        carried.unlink(missing_ok=True)
        is_network = path.suffix in _NETWORK_SUFFIXES and path.name not in _REWRITTEN
        if not (is_network and _link_if_equal(target.parent / EXPORT_KIT / name, path, carried)):
            shutil.copyfile(path, carried)


def _link_if_equal(in_kit: Path, original: Path, link: Path) -> bool:
    """A linked file is read-only, so that it can be replaced but not written through."""
    try:
        if in_kit.is_symlink() or in_kit.samefile(original) or not filecmp.cmp(in_kit, original, shallow=False):
            return False
        os.link(in_kit, link)
    except OSError:  # There is no kit, or the file system has no hard links.
        return False
    link.chmod(link.stat().st_mode & 0o444)
    return True
