# Real GPUs, through the NVIDIA Container Toolkit. Give each GPU to one worker only.
#
#   docker compose --file compose.yaml --file compose.gpus.yaml up --build
services:
  worker-a:
    environment: {GPUMUSTER_SIMULATE: ""}
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["0"], capabilities: [gpu]}]
  worker-b:
    environment: {GPUMUSTER_SIMULATE: ""}
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, device_ids: ["1"], capabilities: [gpu]}]
