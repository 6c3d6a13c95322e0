"""What a `save_policy` has packed."""

from dataclasses import dataclass

from torch_mydev._toolkit.tables import table


@dataclass
class Row:
    tensors: int = 0
    bytes_before: int = 0
    bytes_after: int = 0


class Report(dict[str, Row]):
    """For each op, the tensors that it saved and their bytes on the device, before and after."""

    def __str__(self) -> str:
        rows = sorted(self.items(), key=lambda item: -item[1].bytes_before)
        rows.append(
            ("total", Row(*(sum(vars(row)[key] for row in self.values()) for key in vars(Row()))))
        )
        cells = [(name, *(f"{n:,}" for n in vars(row).values())) for name, row in rows]
        return table(("op", "tensors", "bytes before", "bytes after"), cells)
