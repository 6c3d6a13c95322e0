"""Keeping a stream busy. The times only have to outlast a few Python calls on a loaded machine."""

import torch

SHORT = 200_000_000
LONG = 800_000_000


def busy(stream, nanoseconds=SHORT):
    with stream:
        torch.mydev._sleep(nanoseconds)
    return stream
