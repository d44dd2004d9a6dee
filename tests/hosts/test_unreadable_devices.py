"""`gpumuster join` on a host that has NVIDIA's device files, but where NVML does not load."""

import os

from support.servers import Serve

FAULT = "The machine has /dev/nvidia0, but NVML cannot count its GPUs: NVML Shared Library Not Found."


def test_a_node_whose_gpus_nobody_can_count_is_faulty_and_join_says_so(rig, tmp_path, monkeypatch):
    (tmp_path / "libnvidia-ml.so.1").touch()  # It comes before the real library, if this machine has one.
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    rig.b.shell(f"""
        mkdir -p {tmp_path}/dev/shm; cd {tmp_path}/dev; mount --bind /dev/shm shm; touch nvidia0
        for name in null zero random urandom; do touch $name; mount --bind /dev/$name $name; done
        mount --rbind . /dev
        """)
    with (
        Serve(tmp_path, "--host", rig.a.address, "--simulate", "1", prefix=rig.a.prefix) as server,
        server.join(tmp_path / "join.log", prefix=rig.b.prefix) as joined,
        server.connect() as cluster,
    ):
        assert f"Node 1 (node-b) is faulty. {FAULT}" in joined.output
        assert [(len(node.gpus), node.fault) for node in cluster.topology().nodes] == [(1, None), (0, FAULT)]
        assert [found.detail for found in cluster.doctor() if found.level == "problem"] == [
            f"node-b is faulty. {FAULT}"
        ]
