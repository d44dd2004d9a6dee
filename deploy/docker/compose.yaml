# A head without GPUs, and two workers with four simulated GPUs each. compose.gpus.yaml gives them real ones.
#
#   export GPUMUSTER_TOKEN=$(openssl rand -hex 32)
#   docker compose up --build
name: gpumuster

x-node: &node
  build: {context: ../.., dockerfile: deploy/docker/Dockerfile}
  init: true
  restart: on-failure
  secrets: [token]
  shm_size: 2gb
  stop_grace_period: 30s

x-worker: &worker
  <<: *node
  command: [gpumuster, join, "http://head:7411", --wait, inf]
  environment:
    GPUMUSTER_TOKEN_FILE: /run/secrets/token
    GPUMUSTER_SIMULATE: "4"
  healthcheck:
    test: [CMD, gpumuster, topology, --url, "http://head:7411"]

services:
  head:
    <<: *node
    hostname: head
    command: [gpumuster, serve, --host, head]
    environment:
      GPUMUSTER_TOKEN_FILE: /run/secrets/token
    ports: ["127.0.0.1:7411:7411", "127.0.0.1:8265:8265"]
    volumes: ["state:/home/gpumuster/.local/state"]  # Users, drains and the history outlast the container.
  worker-a: {<<: *worker, hostname: worker-a}
  worker-b: {<<: *worker, hostname: worker-b}

volumes:
  state:

secrets:
  token: {environment: GPUMUSTER_TOKEN}
