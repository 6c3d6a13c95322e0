"""Each fault that is planted in a slot must be laid at that slot."""

import ctypes
import threading

import pytest
import torch
from porting.planting import Planted, listing, text
from porting.sound_kernels import SOUND

from torch_mydev._tools.porting.driver_check import abi
from torch_mydev._tools.porting.driver_check.abi import Ptr

MIB = 1 << 20


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return Planted(tmp_path_factory.mktemp("driver"))


def nothing(*_):
    return abi.OK


def low(place, bits):
    return Ptr(place.buffer, place.offset % 2**bits)


def setting(**capabilities):
    def device_info(host, device, info):
        status = host.device_info(device, info)
        for name, value in capabilities.items():
            setattr(info.contents.capabilities, name, value)
        return status

    return device_info


def giving(number):
    def slot(host, _, result):
        result[0] = number
        return abi.OK

    return slot


def repeats_its_first_chunk(host, stream, to, source, size):
    for done in range(0, size, 8 * MIB):
        part = Ptr(to.buffer, to.offset + done)
        host.copy_on_device(stream, part, source, min(8 * MIB, size - done))
    return abi.OK


def fills_long_runs_by_words(host, stream, to, pattern, size, count):
    if size == 16 and count > MIB:
        size, count = 8, count * 2
    return host.fill(stream, to, pattern, size, count)


def copies_whole_words(host, stream, to, source, size):
    return host.copy_on_device(stream, to, source, size + -size % 4)


def on_a_side_stream(slot):
    """The work follows what is ahead of it, but only the stream's own waits know of it."""
    sides = {}

    def queue(host, stream, *arguments):
        if stream not in sides:
            host.stream_create(0, 0, side := abi.Handle())
            sides[stream] = side.value
        host.event_create(0, event := abi.Handle())
        host.event_record(event, stream)
        host.stream_wait_event(sides[stream], event)
        return getattr(host, slot)(sides[stream], *arguments)

    def joining(other):
        def call(host, stream, *arguments):
            host.stream_synchronize(sides.get(stream, stream), 10_000)
            return getattr(host, other)(stream, *arguments)

        return call

    others = ("stream_synchronize", "stream_query", "copy_to_device", "copy_to_host")
    return {slot: queue} | {other: joining(other) for other in others}


def leaking(slot):
    malloc = ctypes.CDLL(None).malloc

    def call(host, *arguments):
        malloc(40)
        return getattr(host, slot)(*arguments)

    return {slot: call}


def starts_a_thread(host, *arguments):
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    return host.stream_create(*arguments)


def gives_half():
    """Buffers are cut from one arena, so that what passes the end of one lands in the next."""
    arena, taken = torch.empty(64 * MIB, dtype=torch.uint8), 0

    def buffer_create(host, device, size, buffer):
        nonlocal taken
        start = arena.data_ptr() + taken
        taken += size // 2 if size > 2 * MIB else -(-size // 4096) * 4096
        return host.buffer_wrap(device, start, size, buffer)

    return {"buffer_create": buffer_create}


def clears_a_failure(host, stream):
    status = host.stream_query(stream)
    return abi.OK if status == abi.INDEX_ERROR else status


# The check, the slots that are replaced, and how the report starts.
FAULTS = {
    "upload size of 24 bits": (
        "large_copies",
        {"copy_to_device": lambda h, s, to, at, size: h.copy_to_device(s, to, at, size % 2**24)},
        "copy_to_device: it is wrong for 33554432 bytes to offset 0, first at offset 0",
    ),
    "download offset of 32 bits": (
        "large_offsets",
        {"copy_to_host": lambda h, s, to, at, size: h.copy_to_host(s, to, low(at, 32), size)},
        "copy_to_host: for 4096 bytes at offset 4294971392",
    ),
    "fill count of 16 bits": (
        "large_fills",
        {"fill": lambda h, s, to, pattern, size, n: h.fill(s, to, pattern, size, n % 2**16)},
        "fill: it is wrong",
    ),
    "copy past the end": ("buffer_ends", {"copy_on_device": copies_whole_words}, "copy_on_device:"),
    "buffer leak": ("buffer_leaks", {"buffer_destroy": nothing}, "buffer_destroy: it leaks"),
    "pinned leak": ("pinned_leaks", {"pinned_destroy": nothing}, "pinned_destroy: it leaks"),
    "stream leak": ("stream_leaks", {"stream_destroy": nothing}, "stream_destroy: it leaks"),
    "event leak": ("event_leaks", {"event_destroy": nothing}, "event_destroy: it leaks"),
    "events overlook kernels": (
        "events_after_kernels",
        on_a_side_stream("kernel_launch"),
        "kernel_launch or event_synchronize: it does not wait for a kernel",
    ),
    "events overlook fills": ("order_of_fills", on_a_side_stream("fill"), "fill or the events:"),
    "odd alignment": ("devices", {"device_info": setting(alignment=48)}, "device_info: alignment"),
    "free memory in MiB": (
        "free_memory",
        {"memory_free": giving(900)},
        "memory_free: it gives 900",
    ),
    "chunks from one place": (
        "large_copies",
        {"copy_on_device": repeats_its_first_chunk},
        "copy_on_device: it is wrong for 33554432 bytes to offset 0, first at offset 8388608",
    ),
    "long fills by words": ("large_fills", {"fill": fills_long_runs_by_words}, "fill: it is wrong"),
    "fill offset of 31 bits": (
        "large_offsets",
        {"fill": lambda h, s, to, *rest: h.fill(s, low(to, 31), *rest)},
        "fill: for 4096 bytes at offset 2147487744, it writes at offset 4096",
    ),
    "short buffer": ("buffer_ends", gives_half(), "buffer_create or copy_to_device: writing all"),
    "leak per record": (
        "event_leaks",
        leaking("event_record"),
        "event_record or stream_wait_event",
    ),
    "leak per launch": (
        "launch_leaks",
        leaking("kernel_launch"),
        "kernel_launch: it leaks about",
    ),
    "thread per stream": ("stream_leaks", {"stream_create": starts_a_thread}, "stream_destroy:"),
    "query loses a failure": (
        "queued_failure",
        {"stream_query": clears_a_failure},
        "stream_query:",
    ),
    "size is ignored": (
        "older_runtime",
        {"device_info": setting(is_cpu=1)},
        "device_info: it writes",
    ),
    "free memory is constant": ("free_memory", {"memory_free": giving(2**30)}, "memory_free:"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_laid_at_its_slot(planted, fault):
    check, slots, report = FAULTS[fault]
    _, verdict, message = planted.slots(check, **slots)
    if check == "large_offsets" and verdict == "absent":
        pytest.skip(message)
    assert (verdict, message[: len(report)]) == ("FAILED", report), message


def test_a_driver_with_no_device_gets_one_line_with_its_reason(planted):
    (outcome,) = planted.everything(init=giving(0), last_error=lambda _: text("no card is seated"))
    assert outcome.verdict == "FAILED"
    assert outcome.message.endswith("no device, so nothing can be checked: no card is seated")


def test_listed_names_must_be_asked_for_and_agree_with_kernel_find(planted):
    def problems(known, listed):
        kernels = dict.fromkeys(known, SOUND["copy"])
        return planted.slots("kernel_names", kernels, kernel_name=listing(*listed)).message

    sound = ["copy", "relu", "aten::dot", "custom::mine"]
    assert problems(sound, sound + sound) == ""
    wrong = ["sofmax_forward", "dot", "aten::dott"]
    message = problems(["copy", *wrong], [*wrong, "sum"])
    assert 'did you mean "softmax_forward"?' in message
    assert 'and so is named "aten::dot"' in message
    assert '"aten::dott", which the runtime never asks for' in message
    assert '"sum", which kernel_find has for no dtype' in message
    assert 'it lacks "copy"' in message


def test_checks_keep_within_the_capabilities(planted):
    devices = {}

    def buffer_create(host, device, size, buffer):
        status = abi.ERROR if size > 4 * MIB else host.buffer_create(device, size, buffer)
        devices[buffer[0]] = device
        return status

    def copy_on_device(host, stream, to, source, size):
        is_local = devices.get(to.buffer, 0) == devices[source.buffer]
        return host.copy_on_device(stream, to, source, size) if is_local else abi.ERROR

    def kernel_workspace(*_):
        return 10

    def kernel_launch(host, stream, kernel, operands, count, *scalars):
        is_aligned = operands[count - 1].data.offset % 65536 == 0
        return (
            host.kernel_launch(stream, kernel, operands, count - 1, *scalars)
            if is_aligned
            else abi.ERROR
        )

    dtypes = sum(1 << abi.DTYPES[dtype] for dtype in (torch.float32, torch.uint8))
    slots = {
        each.__name__: each
        for each in (buffer_create, copy_on_device, kernel_workspace, kernel_launch)
    }
    slots["device_info"] = setting(dtypes=dtypes, largest_buffer=5 * MIB, peers=0, alignment=65536)
    for check in ("copies_on_device", "event_orders_devices", "large_copies", "buffer_ends"):
        assert planted.slots(check, **slots)[1:] == ("ok", "")
    assert planted.slots("large_offsets", **slots).verdict == "absent"
    scaling, loss = planted.kernels(["masked_scale", "cross_entropy_forward"], **slots)
    assert (scaling.verdict, scaling.message.split(":")[0]) == ("ok", "float32")
    assert loss.verdict == "ok", loss  # Its cases with probabilities need no int64.


def test_a_driver_of_version_1_0_is_asked_for_nothing_newer(planted):
    found = planted.kernels(["amax", "cast"], SOUND, abi_minor=0)
    assert found[0].message.startswith("cast: it matches no")
    assert found[1].message.startswith("float32 float64 float16 bfloat16:")
