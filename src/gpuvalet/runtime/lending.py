"""Where gpuvalet and what it needs are installed. The hook lends them to a kernel or script that lacks them."""

import os
import sys
from importlib.machinery import PathFinder

from gpuvalet.runtime.hook.gpuvalet_share import LENT
from gpuvalet.runtime.inheritance import HOOK_FOLDER


def library_path() -> str:
    folders = [os.path.dirname(os.path.dirname(os.path.dirname(HOOK_FOLDER)))]
    for spec in filter(None, (PathFinder.find_spec(name, sys.path) for name in LENT)):
        if spec.origin:
            folder = os.path.dirname(spec.origin)
            folders.append(os.path.dirname(folder) if spec.submodule_search_locations else folder)
    return os.pathsep.join(dict.fromkeys(folders))
