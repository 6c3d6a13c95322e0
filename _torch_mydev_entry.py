"""Entry points of torch-mydev.

torch loads this module in every process, whether or not it uses the device, so it stands outside
the package and imports nothing of it until it is asked to.
"""

import os
import sys

_in_main = False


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


def ask_for_device(as_cuda: bool, sanitize: bool) -> None:
    """Makes each process started from now on activate the device as it imports torch."""
    for name in ("MYDEV_AUTOLOAD", "MYDEV_ACTIVATE", "TORCH_DEVICE_BACKEND_AUTOLOAD"):
        os.environ[name] = "1"
    if as_cuda:
        os.environ["MYDEV_AS_CUDA"] = "1"
    if sanitize and read_setting("MYDEV_SANITIZE").lower() != "nan":
        os.environ["MYDEV_SANITIZE"] = "1"


def autoload() -> None:
    """Called at the end of `import torch`."""
    if read_flag("MYDEV_AUTOLOAD", default=False):
        import torch_mydev  # noqa: F401


def is_command() -> bool:
    """Whether the package is being imported for `mydev` or `python -m torch_mydev`."""
    # While Python looks for the module of -m, sys.argv[0] is "-m".
    is_dash_m = sys.argv[:1] == ["-m"] and len(sys.orig_argv) >= len(sys.argv)
    module = sys.orig_argv[-len(sys.argv)] if is_dash_m else None
    return _in_main or module in ("torch_mydev", "-mtorch_mydev")


def main() -> int:
    """The `mydev` command."""
    global _in_main
    _in_main = True
    from torch_mydev import _cli

    return _cli.main()
