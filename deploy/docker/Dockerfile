# From the top of the repository: docker build --file deploy/docker/Dockerfile --tag gpumuster .
# torch's wheels bring CUDA and NCCL, and the container runtime brings the driver.
FROM python:3.12-slim

# The compiled data path needs a C compiler, torch.compile a C++ one too, and g++ brings both. NCCL reaches InfiniBand
# and RoCE through libibverbs and its providers. Older KubeRay operators probe their pods with wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 wget \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN GPUMUSTER_REQUIRE_COMPILED=1 pip install --no-cache-dir --constraint /source/constraints.txt /source \
    && python -c "import gpumuster_core._compiled" \
    && useradd --create-home --uid 1000 gpumuster

USER 1000
WORKDIR /home/gpumuster
# A new volume takes its owner from the folder that it is mounted on.
RUN mkdir -p .local/state
# With this file and no statistics, a head that KubeRay starts asks no cloud metadata address where it is.
RUN echo '{}' > ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Even then it would post one report. This is no URL, so the post fails unsent.
ENV RAY_USAGE_STATS_REPORT_URL=nowhere
# GKE mounts the driver here, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

EXPOSE 7411
HEALTHCHECK --start-period=120s CMD wget --quiet --no-proxy --output-document=- "http://$(hostname):7411/healthz"
CMD ["gpumuster", "serve", "--host", "0.0.0.0"]
