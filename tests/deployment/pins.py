"""The versions that the requirements files name."""

import re

from packaging.utils import canonicalize_name

from tests.launching import ROOT


def pins(*files):
    text = "".join((ROOT / name).read_text() for name in files)
    return {canonicalize_name(name): version for name, version in re.findall(r"(?m)^([\w-]+)==(\S+)", text)}
