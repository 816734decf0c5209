# One image for head, workers, the dashboard and the nightly benchmark. From the repository's root:
#   docker build -f cluster/deploy/Dockerfile -t fleettune .
#   docker build -f cluster/deploy/Dockerfile -t fleettune --build-arg VLLM= .     without vLLM
FROM python:3.12-slim

# vLLM compiles kernels at launch, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates wget \
    && rm -rf /var/lib/apt/lists/*

# In an environment of its own, so that its pins and ours need not agree. Its wheels bring CUDA.
ARG VLLM=vllm
RUN if [ -n "$VLLM" ]; then \
        python -m venv /opt/vllm \
        && /opt/vllm/bin/pip install --no-cache-dir "$VLLM" \
        && ln -s /opt/vllm/bin/vllm /usr/local/bin/vllm; \
    fi

COPY pyproject.toml constraints.txt README.md /src/
COPY cluster /src/cluster
COPY core /src/core
COPY driver /src/driver
COPY harness /src/harness
COPY workers /src/workers
RUN pip install --no-cache-dir -c /src/constraints.txt /src && rm -rf /src

# Without ray_bootstrap_config.yaml, Ray asks the clouds' metadata addresses where it runs.
RUN useradd --create-home --uid 1000 fleettune \
    && install -d -o fleettune /cache \
    && echo '{}' > /home/fleettune/ray_bootstrap_config.yaml
USER 1000
WORKDIR /home/fleettune
ENV FLEETTUNE_CACHE=/cache/fleettune \
    FLEETTUNE_MODELS=/cache/models \
    HF_HOME=/cache/huggingface \
    VLLM_CACHE_ROOT=/cache/vllm \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=off \
    RAY_memory_monitor_refresh_ms=0 \
    RAY_worker_niceness=0
CMD ["fleettune", "--help"]
