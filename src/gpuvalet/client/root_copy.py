"""Make a copy of gpuvalet that only root can change and every user can run."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from gpuvalet.daemon import trust
from gpuvalet.model.errors import Failure

_MODULES = ("gpuvalet", "pynvml", "argcomplete", "tomli", "typing_extensions")
_SOURCES = (".py", ".txt", ".html", ".css", ".js", ".svg")
# Apprise and what it needs. These come with their data, such as the certificates that certifi holds.
_APPRISE = (
    "apprise", "certifi", "chardet", "charset_normalizer", "click", "idna", "markdown", "oauthlib", "requests",
    "requests_oauthlib", "urllib3", "yaml",
)  # fmt: skip
# What `gpu web` needs besides. The daemon does without, so an install does not depend on their working.
_WEB = ("anyio", "exceptiongroup", "h11", "prometheus_client", "sniffio", "starlette", "uvicorn")
# And `gpu top`: Textual, and what it needs.
_TOP = ("linkify_it", "markdown_it", "mdit_py_plugins", "mdurl", "platformdirs", "pygments", "rich", "textual")
_LAUNCHER = "#!{prefix}/bin/python -I\nfrom gpuvalet.cli.main import main\n\nraise SystemExit(main())\n"
_WORKS = (
    "import gpuvalet.daemon.serve, gpuvalet.probe.nvml, apprise, certifi, ssl; "
    "assert apprise.Apprise.instantiate('jsons://localhost'); ssl.create_default_context(cafile=certifi.where())"
)


def trusted_python() -> str:
    """An interpreter that only root can change, and that every user can run."""
    least = (3, 10) if importlib.util.find_spec("tomli") else (3, 11)
    check = f"import ctypes, sqlite3, sys, venv; assert sys.version_info >= {least}"
    names = ["python3", *(f"python3.{minor}" for minor in range(20, 9, -1))]
    for path in (*(f"{folder}/{name}" for folder in ("/usr/bin", "/usr/local/bin") for name in names), sys.executable):
        real = Path(path).resolve()
        is_public = real.exists() and all(part.stat().st_mode & 0o001 for part in (real, *real.parents))
        if is_public and not trust.weakness(str(real)):
            works = subprocess.run([real, "-I", "-c", check], capture_output=True).returncode == 0
            if works:
                return path if not trust.weakness(path) and path != sys.executable else str(real)
    raise Failure("there is no Python 3.10 or newer that belongs to root.", "Install the distribution's python3.")


def is_foreign(folder: str) -> bool:
    """Whether something other than such a copy is there: an admin's checkout, say, or an environment of their own."""
    try:
        if not os.path.lexists(folder) or not os.listdir(folder):
            return False
        return b" -I\nfrom gpuvalet.cli.main import main\n" not in Path(folder, "bin/gpu").read_bytes()
    except OSError:
        return True


def require_replaceable(prefix: str) -> None:
    for folder in filter(is_foreign, (prefix, f"{prefix}.old")):
        raise Failure(f"an install would delete {folder}, which no install made.", "Move it elsewhere first.")


def copy_code(python: str, prefix: str) -> None:
    """Built beside the old copy and then swapped in, so that a failure leaves the old one working."""
    draft, old = f"{prefix}.new", f"{prefix}.old"
    for leftover in (draft, old):
        shutil.rmtree(leftover, ignore_errors=True)
    os.umask(0o022)
    call(python, "-I", "-m", "venv", "--without-pip", draft)
    library = call(f"{draft}/bin/python", "-I", "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    for name in _MODULES:
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            continue
        origin = Path(spec.origin)
        sources = sorted(origin.parent.rglob("*")) if spec.submodule_search_locations else [origin]
        top = origin.parent.parent if spec.submodule_search_locations else origin.parent
        for source in (each for each in sources if each.suffix in _SOURCES):
            write_public(f"{library}/{source.relative_to(top)}", source.read_text(encoding="utf-8"))
    for name in (*_APPRISE, *_WEB, *_TOP):
        _copy_package(name, library)
    write_public(f"{draft}/bin/gpu", _LAUNCHER.format(prefix=prefix), 0o755)
    call(f"{draft}/bin/python", "-I", "-m", "compileall", "-q", library)
    call(f"{draft}/bin/python", "-I", "-c", _WORKS)
    if os.path.exists(prefix):
        os.rename(prefix, old)
    os.rename(draft, prefix)
    shutil.rmtree(old, ignore_errors=True)


def _copy_package(name: str, library: str) -> None:
    """Without compiled modules, which may not suit root's Python; these packages all do without."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        return
    folder = Path(spec.origin).parent
    for source in folder.rglob("*"):
        if source.is_file() and source.suffix != ".so":
            copy = Path(library, source.relative_to(folder.parent))
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)
            facts = source.stat()  # with the same time, its bytecode need not be made again
            os.utime(copy, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def write_public(path: str, text: str, mode: int = 0o644) -> None:
    os.umask(0o022)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    Path(path).write_text(text, encoding="utf-8")
    os.chmod(path, mode)


def call(*argv: str) -> str:
    done = subprocess.run(argv, capture_output=True, text=True, errors="replace", cwd="/")
    if done.returncode:
        last_line = (done.stderr.strip() or done.stdout.strip() or f"exit code {done.returncode}").splitlines()[-1]
        raise Failure(f"`{shlex.join(argv)[:120]}` failed: {last_line}")
    return done.stdout
