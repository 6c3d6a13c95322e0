"""Makes views of one device storage share memory after `pickle`, as they do after `torch.save`.

Each tensor pickles its storage through a new TypedStorage, so pickle can't see that two are the
same. Here they all stand for one object, which pickle writes once. The result needs only torch to
load.
"""

import copyreg
import operator
import weakref
from typing import Any

import torch

# The pickler keeps an entry alive for as long as it may meet the storage again.
_representatives: weakref.WeakValueDictionary[tuple[int, torch.dtype], torch.TypedStorage]
_representatives = weakref.WeakValueDictionary()


def register(device_type: str) -> None:
    def reduce(storage: torch.TypedStorage) -> Any:
        untyped = storage._untyped_storage
        if untyped.device.type == device_type:
            first = _representatives.setdefault((untyped._cdata, storage.dtype), storage)
            if first is not storage:
                return operator.getitem, ((first,), 0)
        return storage.__reduce__()

    copyreg.pickle(torch.TypedStorage, reduce)
