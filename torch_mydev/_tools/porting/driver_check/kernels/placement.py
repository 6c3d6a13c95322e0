"""An operand's bytes, between guards, as they go to a device and come back."""

import torch
from torch import Tensor

GUARD = 1024


class Placement:
    def __init__(self, operand: Tensor, is_written: bool, shift: int) -> None:
        """The first element is `shift` elements past an aligned offset."""
        self.operand, self.is_written = operand, is_written
        self.lead = GUARD + shift * operand.itemsize
        last = sum((n - 1) * step for n, step in zip(operand.shape, operand.stride(), strict=True))
        self.span = (last + 1) * operand.itemsize
        # A stray read of an input's guard gives a NaN, or a huge index. An output's is another
        # value, so that a copy that runs on shows too.
        guard = 0xA5 if is_written else 0xFF if operand.is_floating_point() else 0x5A
        size = (self.lead + self.span + 2 * GUARD - 1) // GUARD * GUARD
        self.image = torch.full((size,), guard, dtype=torch.uint8)
        _once(self._bits(self.image)).copy_(_once(_as_integers(operand)))

    def _bits(self, image: Tensor) -> Tensor:
        return _as_integers(self.values(image))

    def values(self, image: Tensor) -> Tensor:
        operand = self.operand
        start = self.lead // operand.itemsize
        return image.view(operand.dtype).as_strided(operand.shape, operand.stride(), start)

    def stray_write(self, image: Tensor) -> str | None:
        """Says where an image that came back has changed, outside an output's elements."""
        allowed = self.image
        if self.is_written:
            allowed = allowed.clone()
            _once(self._bits(allowed)).copy_(_once(self._bits(image)))
        if torch.equal(image.view(torch.int64), allowed.view(torch.int64)):
            return None
        at = int((image != allowed).byte().argmax()) - self.lead
        if at < 0:
            return f"{-at} bytes before the start of"
        if at >= self.span:
            return f"at byte {at - self.span} past the end of"
        place = f"at {at // self.operand.itemsize} elements from the start,"
        return f"{place} in a gap of" if self.is_written else f"{place} to its input"


def _as_integers(tensor: Tensor) -> Tensor:
    dtypes = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(dtypes[tensor.itemsize])


def _once(tensor: Tensor) -> Tensor:
    """Without the repeats that a stride of 0 makes."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
