"""The headers, check-driver's copies of them and the reference say the same."""

import ctypes
import re

from support import ROOT, run
from torch_mydev._tools.porting.driver_check import abi, checks
from torch_mydev._tools.porting.driver_check.kernels.case import name_of
from torch_mydev._tools.porting.driver_check.kernels.entry import ANY, FLOATS, INT64, NUMBERS, SIZES
from torch_mydev._tools.porting.driver_check.kernels.families.cross_entropy import STATE
from torch_mydev._tools.porting.driver_check.kernels.table import TABLE

DRIVER = (ROOT / "csrc/driver/mydev_driver.h").read_text()
KERNELS = (ROOT / "csrc/driver/mydev_kernels.h").read_text()
REFERENCE = (ROOT / "docs/driver-abi.md").read_text()


def test_python_and_the_reference_have_the_headers_slots():
    def slots(text):
        return re.findall(r"^  [\w *]+ \(\*(\w+)\)\(", text, re.MULTILINE)

    table = DRIVER.split("} MydevRuntime;")[1]
    assert slots(table) == list(abi.SLOTS)
    assert slots(table.split("Optional, from version 1.1")[1]) == list(abi.FROM_1_1)
    assert [slot for slot in abi.SLOTS if f"`{slot}`" not in REFERENCE] == []


def test_python_has_the_headers_numbers_and_layouts(tmp_path):
    facts = {f"MYDEV_{name_of(dtype).upper()}": number for dtype, number in abi.DTYPES.items()}
    assert len(facts) + 1 == DRIVER.split("} MydevStatus;")[1].split("} MydevDtype;")[0].count(
        " = "
    )
    facts |= {
        "MYDEV_ABI_MAJOR": abi.ABI_MAJOR,
        "MYDEV_ABI_MINOR": abi.ABI_MINOR,
        "MYDEV_ERROR_INDEX": abi.INDEX_ERROR,
        "MYDEV_ERROR_PERMANENT": abi.PERMANENT_ERROR,
        "MYDEV_CROSS_ENTROPY_STATE": STATE,
    }
    structs = "Runtime Operand Scalar Capabilities DeviceInfo".split()
    for name, struct in ({"Driver": abi.Table} | {n: getattr(abi, n) for n in structs}).items():
        facts[f"sizeof(Mydev{name})"] = ctypes.sizeof(struct)
        for field, _ in struct._fields_:
            facts[f"offsetof(Mydev{name}, {field})"] = getattr(struct, field).offset
    asserts = "".join(f"static_assert({fact} == {value});\n" for fact, value in facts.items())
    (tmp_path / "facts.cpp").write_text(DRIVER + KERNELS + asserts)
    run(["c++", "-std=c++17", "-fsyntax-only", tmp_path / "facts.cpp"])


def described_kernels():
    """Each name, with the comments that introduce its family and that list its operands."""
    found, family, listing = {}, "", ""
    blocks = re.findall(
        r'^/\*((?:(?!\*/).)*)\*/\n((?:#define \w+ "[^\n]*\n)+)', KERNELS, re.M | re.S
    )
    for comment, defines in blocks:
        if not comment.startswith(("  ", " The same", " The input's gradient")):
            family = " ".join(comment.replace("\n *", " ").split())
        listing = listing if comment.startswith(" The same") else comment
        found |= dict.fromkeys(re.findall(r'"(\w+)"', defines), (family, listing))
    return found


def test_the_table_has_the_headers_kernels():
    names = re.findall(r'^#define \w+ "(\w+)"', KERNELS, re.M)
    assert [entry.name for entry in TABLE] == names == list(described_kernels())


def test_the_table_has_the_headers_versions_and_operands():
    described = described_kernels()
    for entry in TABLE:
        family, listing = described[entry.name]
        assert entry.minor == ("from 1.1" in family), entry.name
        assert bool(entry.dtypes_from_1_1) <= ("From 1.1" in family), entry.name
        assert entry.is_contiguous == ("contiguous" in family), entry.name
        if entry.name.startswith("foreach_"):
            formula = re.search(rf'"{entry.name}" +/\*(.*)\*/', KERNELS)[1]
            operands = [*sorted(set(re.findall(r"\b[xyz]\b", formula))), "->", "output"]
        else:
            rows = re.findall(r"^(?: \*)?   (\w[\w?, ]*?)  +(in|out)\b\??(?: |;|$)", listing, re.M)
            sides = [", ".join(n for n, way in rows if way == side) for side in ("in", "out")]
            operands = re.findall(r"\w+|->", " -> ".join(sides).replace("each ", ""))
        assert re.findall(r"\w+|->", entry.operands) == operands, entry.name


def row_of(entry):
    words = {
        FLOATS: "floats",
        FLOATS + INT64: "floats, int64",
        INT64: "int64",
        SIZES: "by size",
        NUMBERS: "any but bool",
        ANY: "any",
    }
    dtypes = words[entry.dtypes]
    if entry.dtypes_from_1_1:
        dtypes += f"; from 1.1, {words[entry.dtypes + entry.dtypes_from_1_1]}"
    return f"| `{entry.name}` | 1.{entry.minor} | {dtypes} | {entry.serves} |"


def test_the_reference_has_the_tables_kernels():
    section = REFERENCE.split("\n## Kernels\n")[1].split("\n## ")[0]
    assert re.findall(r"^\| `\w+` \| 1\.\d .*", section, re.M) == list(map(row_of, TABLE))


def test_names_of_checks_fit_their_column():
    names = [check.__name__ for check in checks.BASIC + checks.OTHERS]
    assert max(map(len, names + [entry.name for entry in TABLE])) < 30
