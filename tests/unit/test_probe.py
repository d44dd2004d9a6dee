"""The probe against pretend hardware: NVML's functions are replaced, and so is the CUDA driver in the child process."""

import ctypes
import json
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml
import pytest

from gpumuster_workers.node import probe
from gpumuster_workers.node.probe import FoundGpu, Inventory

PRETEND_DRIVER = """
import ctypes, json, os, uuid

class Driver:
    def __init__(self, name):
        self.uuids = json.loads(os.environ["PRETEND_CUDA_ORDER"])
        if name != "libcuda.so.1" or self.uuids is None:
            raise OSError(name)
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            self.uuids = [self.uuids[int(index)] for index in visible.split(",")]
    def cuInit(self, flags):
        return 0
    def cuDeviceGetCount(self, count):
        count._obj.value = len(self.uuids)
    def cuDeviceGet(self, device, index):
        device._obj.value = index
    def cuDeviceGetUuid(self, raw, device):
        raw.raw = uuid.UUID(self.uuids[device.value].removeprefix("GPU-")).bytes

ctypes.CDLL = Driver
"""


@dataclass
class Device:
    uuid: str
    name: str
    memory: int
    bus: str = "00000000:FF:00.0"
    affinity: int = 0
    island: int | None = None
    uncorrected: int | None = None


def uuid_of(letter):
    return f"GPU-{letter * 8}-0123-4567-89ab-cdef01234567"


A, B, C, D = map(uuid_of, "abcd")
MIG = "MIG-eeeeeeee-0123-4567-89ab-cdef01234567"


class Hardware:
    """Like NVML, it answers only between init and shutdown, and gives a new handle each time."""

    def __init__(self):
        self.devices = [
            Device(A, "NVIDIA H100", 80 << 30, "00000000:3B:00.0", island=1),
            Device(B, "NVIDIA L4", 24 << 30, "00000000:5E:00.0"),
            Device(C, "NVIDIA H200", 141 << 30, affinity=0b100, island=1),
            Device(D, "NVIDIA A100", 40 << 30, affinity=0b11),
        ]
        self.instances = [Device(MIG, "NVIDIA A100 MIG 1g.5gb", 5 << 30)]
        self.refused = set()
        self.sessions = 0

    def check(self, query, uuid=None):
        if not self.sessions:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        if (query, uuid) in self.refused:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)

    def handle(self, devices):
        if not devices:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        self.check("handle", devices[0].uuid)
        return SimpleNamespace(**vars(devices[0]))

    def answer(self, query, handle, value):
        self.check(query, handle.uuid)
        return value

    def nvmlInit(self):
        if ("init", None) in self.refused:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
        self.sessions += 1

    def nvmlShutdown(self):
        self.check("shutdown")
        self.sessions -= 1

    def nvmlDeviceGetCount(self):
        self.check("count")
        return len(self.devices)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self.handle(self.devices[index : index + 1])

    def nvmlDeviceGetHandleByUUID(self, uuid):
        return self.handle([device for device in self.devices + self.instances if device.uuid == uuid])

    def nvmlDeviceGetUUID(self, handle):
        return self.answer("uuid", handle, handle.uuid)

    def nvmlDeviceGetName(self, handle):
        return self.answer("name", handle, handle.name)

    def nvmlDeviceGetMemoryInfo(self, handle):
        return self.answer("memory", handle, pynvml.c_nvmlMemory_t(total=handle.memory, free=1, used=2))

    def nvmlDeviceGetUtilizationRates(self, handle):
        return self.answer("rates", handle, pynvml.c_nvmlUtilization_t(gpu=37, memory=5))

    def nvmlDeviceGetDeviceHandleFromMigDeviceHandle(self, handle):
        return self.handle(self.devices[-1:])

    def nvmlDeviceGetTotalEccErrors(self, handle, kind, counter):
        if handle.uncorrected is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        since_reset = (kind, counter) == (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
        return self.answer("ecc", handle, handle.uncorrected if since_reset else 99)

    def nvmlSystemGetDriverVersion(self):
        return "580.65.06"

    def nvmlSystemGetCudaDriverVersion(self):
        return 13010

    def nvmlDeviceGetPciInfo(self, handle):
        return self.answer("pci", handle, pynvml.nvmlPciInfo_t(busId=handle.bus.encode()))

    def nvmlDeviceGetMemoryAffinity(self, handle, size, scope):
        return self.answer("affinity", handle, (ctypes.c_ulonglong * size)(handle.affinity))

    def nvmlDeviceGetP2PStatus(self, handle, other, kind):
        linked = kind != pynvml.NVML_P2P_CAPS_INDEX_NVLINK or (handle.island and handle.island == other.island)
        return self.answer("p2p", handle, pynvml.NVML_P2P_STATUS_OK if linked else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED)


@pytest.fixture(autouse=True)
def hardware(monkeypatch, tmp_path):
    pretend = Hardware()
    for name in filter(lambda name: name.startswith("nvml"), dir(pretend)):
        monkeypatch.setattr(pynvml, name, getattr(pretend, name))
    for bus, node in (("0000:3b:00.0", 1), ("0000:5e:00.0", -1)):
        (tmp_path / bus).mkdir()
        (tmp_path / bus / "numa_node").write_text(f"{node}\n")
    monkeypatch.setattr(probe, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(probe, "_DEVICE_FILES", tmp_path)
    (tmp_path / "sitecustomize.py").write_text(PRETEND_DRIVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PRETEND_CUDA_ORDER", json.dumps([A, B, C, D]))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    yield pretend
    assert pretend.sessions == 0


@pytest.fixture
def discover(monkeypatch):
    """Find the GPUs as a node does that was started with this preset."""

    def run(visible=None):
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        found = probe.real_gpus(probe.preset_ids(visible, probe.count_gpus()))
        run.fault = found.fault
        return [(gpu.ray_id, gpu.uuid) for gpu in found.gpus]

    return run


def test_each_gpu_has_its_model_uuid_memory_numa_node_and_nvlink_peers():
    found = probe.real_gpus(["0", "1", "2", "3"])
    assert found.fault is None
    assert list(found.gpus) == [
        FoundGpu("0", A, "NVIDIA H100", 80 << 30, numa_node=1, nvlink_peers=(C,)),
        FoundGpu("1", B, "NVIDIA L4", 24 << 30),
        FoundGpu("2", C, "NVIDIA H200", 141 << 30, numa_node=2, nvlink_peers=(A,)),
        FoundGpu("3", D, "NVIDIA A100", 40 << 30),
    ]


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("3,1", [("3", D), ("1", B)]),
        (C, [(C, C)]),
        ("GPU-bbbb", [("GPU-bbbb", B)]),
        (MIG, [(MIG, MIG)]),
        (f"{D},{A}", [(D, D), (A, A)]),
        (uuid_of("f"), []),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
    ],
)
def test_a_preset_lists_exactly_its_devices(discover, visible, expected):
    assert discover(visible) == expected


@pytest.mark.parametrize(("visible", "count"), [("0,2,-1,1", 2), ("1,4,0", 1), ("0, 1", 2), ("0,²", 1)])
def test_a_preset_ends_at_its_first_entry_that_names_no_device(monkeypatch, visible, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert probe.count_gpus() == count


def test_numbers_follow_the_order_of_cuda_and_not_that_of_nvml(discover, monkeypatch):
    monkeypatch.setenv("PRETEND_CUDA_ORDER", json.dumps([C, A, D, B]))
    assert discover() == [("0", C), ("1", A), ("2", D), ("3", B)]
    assert discover("2,0") == [("2", D), ("0", C)]


def test_the_order_of_nvml_is_used_when_cuda_cannot_be_asked(discover, monkeypatch):
    monkeypatch.setenv("PRETEND_CUDA_ORDER", "null")
    assert discover("2,0") == [("2", C), ("0", A)]


def test_a_gpu_that_cuda_does_not_see_is_not_made_up_for_by_listing_another_twice(discover, monkeypatch):
    monkeypatch.setenv("PRETEND_CUDA_ORDER", json.dumps([A, C, D]))
    assert discover() == [("0", A), ("1", C), ("2", D)]
    assert discover.fault == "Ray counts 4 GPUs, but 1 cannot be read: device 3 (CUDA sees only 3)."


@pytest.mark.parametrize("query", ["handle", "uuid", "name"])
def test_a_device_that_nvml_refuses_is_left_out_and_the_others_keep_their_ids(discover, hardware, query):
    hardware.refused = {(query, B)}
    assert discover() == [("0", A), ("2", C), ("3", D)]
    assert discover.fault == "Ray counts 4 GPUs, but 1 cannot be read: device 1 (NVML: GPU is lost)."


def test_when_nvml_refuses_every_device_each_is_named(discover, hardware):
    hardware.refused = {("handle", A), ("name", C)}
    assert discover("2,0") == []
    assert discover.fault.endswith("2 cannot be read: device 2 (NVML: GPU is lost), device 0 (NVML: GPU is lost).")


def test_a_gpu_that_tells_only_its_name_is_still_listed(hardware):
    hardware.refused = {(query, A) for query in ("memory", "pci", "affinity", "p2p")}
    assert probe.real_gpus([A, C]).gpus[0] == FoundGpu(A, A, "NVIDIA H100", 0)


def test_a_machine_without_a_driver_has_no_gpus(hardware):
    hardware.refused = {("init", None)}
    assert (probe.count_gpus(), probe.uncounted_gpus(None)) == (0, Inventory())


def test_gpus_that_ray_counts_without_a_driver_are_a_fault(hardware):
    hardware.refused = {("init", None)}
    fault = "Ray counts 2 GPUs, but NVML does not start: NVML Shared Library Not Found."
    assert probe.real_gpus(["0", "1"]) == Inventory((), fault)


@pytest.mark.parametrize("visible", [None, "0", A])
@pytest.mark.parametrize(("query", "cause"), [("init", "NVML Shared Library Not Found"), ("count", "GPU is lost")])
def test_device_files_that_nvml_cannot_count_are_a_fault(hardware, tmp_path, visible, query, cause):
    for name in ("nvidia0", "nvidiactl", "nvidia-uvm"):
        (tmp_path / name).touch()
    assert probe.uncounted_gpus(visible) == Inventory()  # Somebody told Ray that there are none.
    hardware.refused = {(query, None)}
    fault = f"The machine has {tmp_path}/nvidia0, but NVML cannot count its GPUs: {cause}."
    assert probe.uncounted_gpus(visible) == Inventory((), fault)


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_devices_that_the_user_has_hidden_are_no_fault(hardware, tmp_path, visible):
    (tmp_path / "nvidia0").touch()
    hardware.refused = {("init", None)}
    assert probe.uncounted_gpus(visible) == Inventory()


def test_a_driver_that_cannot_count_has_no_gpus(hardware):
    hardware.refused = {("count", None)}
    assert probe.count_gpus() == 0


def test_simulated_gpus_keep_their_uuids_for_a_seed_and_those_of_a_preset():
    gpus = probe.simulated_gpus(["0", "1", MIG], "one")
    assert gpus == probe.simulated_gpus(["0", "1", MIG], "one")
    assert all(gpu.simulated for gpu in gpus)
    assert gpus[2].uuid == MIG
    assert len({gpu.uuid for gpu in gpus[:2] + probe.simulated_gpus(["0", "1"], "two")}) == 4


def test_usage_and_the_driver_are_read_where_nvml_tells_them(hardware):
    hardware.refused |= {("rates", MIG), ("handle", B)}
    assert probe.usage([A, B, MIG]) == {A: (0.37, 2), MIG: (None, 2)}
    assert (probe.driver(), hardware.sessions) == (("580.65.06", 13), 0)


def test_a_gpu_is_faulty_if_it_is_lost_or_has_had_uncorrectable_errors_since_its_reset(hardware):
    hardware.devices[0].uncorrected = hardware.devices[3].uncorrected = 0
    assert probe.faults([A, B, C, D, MIG]) == {}
    hardware.refused |= {("memory", B), ("handle", C)}
    hardware.devices[3].uncorrected = 2
    errors = "NVML counts 2 uncorrectable memory errors since its last reset."
    lost = "NVML reports it as lost."
    assert probe.faults([A, B, C, D, MIG]) == {B: lost, C: lost, D: errors, MIG: errors}
