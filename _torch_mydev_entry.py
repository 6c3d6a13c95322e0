"""Entry points of torch-mydev.

torch loads this module in every process, whether or not it uses the device, so it stands outside
the package and imports nothing of it until it is asked to.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable
from types import FrameType

# Each of these asks for the device.
PYTEST_FLAGS = {
    "--mydev": "activate the mydev device",
    "--mydev-as-cuda": "as --mydev, and code that asks for CUDA gets the device",
    "--mydev-sanitize": "as --mydev, and the sanitizer is on",
    "--mydev-no-leaks": "as --mydev, and every test fails if its device memory outlives it",
    "--mydev-no-sync": "as --mydev, and every test fails if the code under test has a hidden wait",
}
_in_main = False
# A context in which the user sees what is printed. Under pytest, the plugin replaces it.
uncaptured: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def read_setting(name: str) -> str:
    """An environment variable without the padding that shells and .env files leave on it."""
    return os.environ.get(name, "").strip("\ufeff \t\r\n\"'")


def read_flag(name: str, default: bool) -> bool:
    text = read_setting(name)
    if not text:
        return default
    if text.lower() in ("1", "true", "yes", "on"):
        return True
    if text.lower() in ("0", "false", "no", "off"):
        return False
    raise ValueError(f'mydev: {name}="{text}" is neither on nor off; write 1 or 0')


def names_a_file(gpu: str) -> bool:
    return os.sep in gpu or "." in gpu


def ask_for_device(as_cuda: bool, sanitize: bool, gpu: str | None) -> None:
    """Makes each process started from now on activate the device as it imports torch."""
    for name in ("MYDEV_AUTOLOAD", "MYDEV_ACTIVATE", "TORCH_DEVICE_BACKEND_AUTOLOAD"):
        os.environ[name] = "1"
    if as_cuda:
        os.environ["MYDEV_AS_CUDA"] = "1"
    if sanitize and read_setting("MYDEV_SANITIZE").lower() != "nan":
        os.environ["MYDEV_SANITIZE"] = "1"
    if gpu := (gpu or read_setting("MYDEV_GPU")).strip():
        # A process may start in another folder.
        is_file = names_a_file(gpu)
        os.environ["MYDEV_GPU"] = os.path.abspath(os.path.expanduser(gpu)) if is_file else gpu


def follow_pytests_options() -> bool:
    """Asks for the device if pytest is loading its plugins, and has one of our options.

    It loads those of `-p` before ours, and reads the options only after all. By then its own frames
    hold the whole command line, with what the settings and the environment add.
    """
    frame: FrameType | None = sys._getframe() if "_pytest.config" in sys.modules else None
    while frame is not None:
        is_pytests = frame.f_globals.get("__name__") == "_pytest.config"
        if is_pytests and frame.f_code.co_name in ("parse", "_preparse"):
            words = [w for arg in frame.f_locals.get("args", ()) for w in str(arg).split("=", 1)]
            gpu = dict(itertools.pairwise(words)).get("--mydev-gpu")
            if not gpu and PYTEST_FLAGS.keys().isdisjoint(words):
                return False
            ask_for_device("--mydev-as-cuda" in words, "--mydev-sanitize" in words, gpu)
            return True
        frame = frame.f_back
    return False


def autoload() -> None:
    """Called at the end of `import torch`."""
    follow_pytests_options()
    stands_in = bool(read_setting("MYDEV_GPU")) or read_flag("MYDEV_AS_CUDA", default=False)
    # If one of the two is importing torch, it activates the device once it is whole.
    packages = {"torch_mydev", read_setting("MYDEV_PACKAGE")}
    if read_flag("MYDEV_AUTOLOAD", default=stands_in) and packages.isdisjoint(sys.modules):
        import torch_mydev  # noqa: F401


def is_command(package: str = "torch_mydev") -> bool:
    """Whether the package is being imported for `mydev` or for `python -m` with its name."""
    # While Python looks for the module of -m, sys.argv[0] is "-m".
    is_dash_m = sys.argv[:1] == ["-m"] and len(sys.orig_argv) >= len(sys.argv)
    module = sys.orig_argv[-len(sys.argv)] if is_dash_m else None
    return _in_main or module in (package, f"-m{package}")


def main() -> int:
    """The `mydev` command."""
    global _in_main
    _in_main = True
    from torch_mydev import _cli

    return _cli.main()
