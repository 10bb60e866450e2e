"""A pseudo-terminal in place of the real one, as a command's output. Keys and job control stay with the real one."""

import contextlib
import fcntl
import os
import re
import signal
import termios
from collections.abc import Mapping, Sequence

from gpuvalet.model.errors import Failure
from gpuvalet.runtime.program import locate

_INPUT, _OUTPUT, _LOCAL, _KEYS = 0, 1, 3, 6  # in what tcgetattr returns
_PYTHON = re.compile(r"(?:python|pypy)[\d.]*t?")
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed", "vllm")
_WRAPPERS = ("env", "nice", "timeout", "time", "taskset", "numactl", "uv", "poetry", "pixi")
_INTERACTIVE = re.compile(r"(?i)(?:i|pt|pti|b)python\d?|jupyter.*|i?pu?db\d?|code|asyncio|pydoc\d?|xonsh|gpu(?:valet)?")


def suits(argv: Sequence[str], environment: Mapping[str, str]) -> bool:
    """Only Python programs: a shell or a pager takes its stderr for the terminal that it is to control and read."""
    name = os.path.basename(argv[0])
    if name in _WRAPPERS:
        starts = (at for at, word in enumerate(argv) if at and _is_program(word, environment))
        return (at := next(starts, None)) is not None and suits(argv[at:], environment)
    if _PYTHON.fullmatch(name):
        return _runs_a_program(argv[1:])
    return not _INTERACTIVE.fullmatch(name) and (name in _LAUNCHERS or _has_python_shebang(argv[0], environment))


def _is_program(word: str, environment: Mapping[str, str]) -> bool:
    with contextlib.suppress(Failure):
        return word in _LAUNCHERS or bool(_PYTHON.fullmatch(word) or locate(word, environment))
    return False


def _runs_a_program(arguments: Sequence[str]) -> bool:
    words = iter(arguments)
    for word in words:
        if not word.startswith("-"):
            return not _INTERACTIVE.fullmatch(os.path.basename(word))
        options = re.match(r"-[^-cimWX]*([cimWX]?)(.*)", word)
        if not options or word == "-" or options[1] in ("c", "i"):
            return False
        value = options[2] or (next(words, "") if options[1] else "")
        if options[1] == "m":
            return not _INTERACTIVE.fullmatch(value)
    return False


def _has_python_shebang(name: str, environment: Mapping[str, str]) -> bool:
    try:
        with open(locate(name, environment), "rb") as file:
            first = file.readline(256)
    except (Failure, OSError):
        return False
    return first.startswith(b"#!") and b"python" in first


class StandIn:
    LOOK_MS = 200  # nothing announces a change of modes

    def __init__(self, real: int) -> None:
        self._real, self._resized = real, -1
        self.outlet, self.inlet = os.openpty()
        try:
            modes = termios.tcgetattr(real)
            modes[_OUTPUT] &= ~termios.OPOST  # the real one does that
            termios.tcsetattr(self.inlet, termios.TCSANOW, modes)
            self._modes, self._is_behind = termios.tcgetattr(self.outlet), False
        except termios.error as error:
            raise OSError(*error.args) from None
        self._copy_size()

    def listen(self) -> int:
        """A descriptor that becomes readable when the window is resized."""
        self._resized, waking = os.pipe2(os.O_NONBLOCK)
        signal.set_wakeup_fd(waking)
        signal.signal(signal.SIGWINCH, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGWINCH])
        return self._resized

    def mirror(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self._resized, 256)
        with contextlib.suppress(OSError, termios.error):
            if self._copy_size():  # the command may have asked before the size was here
                os.killpg(0, signal.SIGWINCH)
            self._copy_modes()

    def _copy_size(self) -> bool:
        size, before = (fcntl.ioctl(fd, termios.TIOCGWINSZ, bytes(8)) for fd in (self._real, self.outlet))
        if size != before:
            fcntl.ioctl(self.outlet, termios.TIOCSWINSZ, size)
        return size != before

    def _copy_modes(self) -> None:
        """curses sets the modes of its input through its output."""
        modes = termios.tcgetattr(self.outlet)
        self._modes, self._is_behind = modes, self._is_behind or modes != self._modes
        if self._is_behind and self._is_in_foreground():
            real = termios.tcgetattr(self._real)
            for part in (_INPUT, _LOCAL, _KEYS):
                real[part] = modes[part]
            termios.tcsetattr(self._real, termios.TCSANOW, real)
            self._is_behind = False

    def _is_in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self._real) == os.getpgrp()
        except OSError:  # no job control applies to it
            return True
