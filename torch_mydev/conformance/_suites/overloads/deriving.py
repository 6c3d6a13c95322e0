"""Calls for an overload that no sample makes, from those of its relatives.

`add.out`, `add_.Scalar` and `_foreach_add.List` all take what `add.Tensor` does, give or take a
list or a number. So arguments are matched by name, then by place, and the CPU says if that works.
"""

import collections
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch

from torch_mydev._kernels.schemas import Op
from torch_mydev.conformance._judging.moving import Mover, OnCpu, is_dense
from torch_mydev.conformance._suites.direct import Arguments
from torch_mydev.conformance._suites.overloads.corpus import Recorded, recorded

_CALLS_JUDGED, _MOST_TRIED = 3, 40
_AROUND_A_NAME = re.compile(r"^_*(foreach_|special_|linalg_|unsafe_)?|(_copy|_functional)?_*$")
# Every device takes these on the CPU.
_ON_THE_HOST = re.compile(
    r".* (batch_sizes|tensor_indices_or_sections|scalars|high)"
    r"|_pack_padded_sequence (lengths|out1)|_reshape_from_tensor shape"
)
# They crash on a call that was meant for another overload.
_TRUSTING = ("_ctc_loss_backward", "_native_batch_norm_legit")
_MISSING: Any = object()


def calls_of(op: Op) -> list[Arguments]:
    own = recorded().get(op, [])
    if _is_question(op):
        own = [Recorded({"self": torch.ones(4, 6)[1:].T, "dim": 1, "memory_format": 0}, []), *own]
    # One with the same overload name is the likeliest to fit.
    relatives = sorted(_families()[_family(op)], key=lambda other: _distance(op, other))
    if op.overloadpacket.__name__ in _TRUSTING:
        relatives = [other for other in relatives if _distance(op, other)[0] == 0]
    donors = [*own, *(call for other in relatives if other != op for call in recorded()[other])]
    made = (given for donor in donors[:_MOST_TRIED] for given in _adapted(op, donor))
    works = (given for given in made if _works(op, given))
    return list(itertools.islice(works, min(len(own) or 2, _CALLS_JUDGED)))


def _is_question(op: Op) -> bool:
    """About one tensor, such as its size. Python asks those without the dispatcher."""
    takes = [(p.name, str(p.type)) for p in op._schema.arguments]
    gives = [str(result.type) for result in op._schema.returns]
    return takes[:1] == [("self", "Tensor")] and len(takes) < 3 and gives in (["int"], ["bool"])


def _family(op: Op) -> str:
    name = re.sub(r"^__i(?=and|or|xor|.shift)", "__", op.overloadpacket.__name__)
    return _AROUND_A_NAME.sub("", name)


@functools.cache
def _families() -> dict[str, list[Op]]:
    families = collections.defaultdict(list)
    for op in recorded():
        families[_family(op)].append(op)
    return families


def _distance(op: Op, other: Op) -> tuple[int, bool, str]:
    ours, theirs = (
        {(p.name, str(p.type)) for p in x._schema.arguments if not p.is_out} for x in (op, other)
    )
    return len(ours ^ theirs), op.overloadpacket != other.overloadpacket, str(other)


def _adapted(op: Op, donor: Recorded) -> Iterator[Arguments]:
    parameters = op._schema.arguments
    names = {parameter.name for parameter in parameters}
    spare = [value for name, value in donor.named.items() if name not in names and name != "out"]
    results = iter(donor.results)
    args = []
    kwargs: dict[str, Any] = {}
    for parameter in parameters:
        kind = str(parameter.type)
        value = _converted(donor.named.get(parameter.name, _MISSING), kind)
        if parameter.is_out and parameter.name not in donor.named:
            value = _out(kind, results, op)
        elif value is _MISSING and not parameter.has_default_value():
            is_enum = kind == "int" and str(parameter.real_type) != "int"
            fits = (not is_enum and _converted(x, kind) is not _MISSING for x in spare)
            fitting = [number for number, does in enumerate(fits) if does]
            value = _converted(spare.pop(fitting[0]), kind) if fitting else _guess(parameter)
        if parameter.name == "device" and "Optional" in kind:
            value = torch.device("cpu")
        is_kept = _ON_THE_HOST.fullmatch(f"{op.overloadpacket.__name__} {parameter.name}")
        if is_kept and isinstance(value, torch.Tensor):
            value = OnCpu(value)
        if value is _MISSING and not parameter.has_default_value():
            return
        if parameter.kwarg_only:
            kwargs |= {} if value is _MISSING else {parameter.name: value}
        else:
            args.append(parameter.default_value if value is _MISSING else value)
    yield tuple(args), kwargs


def _converted(value: Any, kind: str) -> Any:
    if isinstance(value, torch.Generator):
        value = None
    if (
        value is _MISSING
        or kind == "Storage"
        or (value is None and not kind.startswith("Optional["))
    ):
        return _MISSING
    kind = re.sub(r"^Optional\[(.*)\]$", r"\1", kind)
    is_list = isinstance(value, list | tuple)
    if value is None or (kind == "List[Optional[Tensor]]" and is_list):
        return value
    if inner := re.fullmatch(r"List\[(.*)\]", kind):
        # A foreach op gets two tensors for each one. An integer is a list of one.
        values = value if is_list else [value] * (2 if inner[1] in ("Tensor", "number") else 1)
        made = [_converted(x.clone() if torch.is_tensor(x) else x, inner[1]) for x in values]
        return _MISSING if any(x is _MISSING for x in made) else made
    if is_list:
        return _converted(value[0], kind) if len(value) == 1 else _MISSING
    if kind == "Tensor":
        is_number = isinstance(value, int | float | complex)
        return torch.tensor(value) if is_number else value if torch.is_tensor(value) else _MISSING
    if torch.is_tensor(value):
        is_number = kind in ("number", "float") and is_dense(value) and not value.is_quantized
        return value.flatten()[0].item() if is_number else _MISSING
    types = {"bool": (bool,), "float": (float, int), "str": (str,), "number": (float, int, complex)}
    return value if type(value) in types.get(kind, (type(value),)) else _MISSING


def _guess(parameter: Any) -> Any:
    kind = str(parameter.real_type)  # To `type`, a dtype or a layout is an int.
    if kind.startswith("Optional["):
        return None
    return {"bool": False, "int": 0, "List[int]": [0], "number": 2, "float": 0.5}.get(
        kind, _MISSING
    )


def _out(kind: str, results: Iterator[torch.Tensor], op: Op) -> Any:
    def like(result: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(result) if is_dense(result) else result.clone()

    if kind == "Tensor":
        return next(map(like, results), _MISSING)
    found = list(results)
    return list(map(like, found * 2 if "foreach" in str(op) and len(found) == 1 else found))


def _works(op: Op, given: Arguments) -> bool:
    try:
        args, kwargs = Mover(torch.device("cpu"))(given)
        op(*args, **kwargs)
    except Exception:
        return False
    return True
