# From the repository's root:
#   docker build -f infra/Dockerfile --target cpu -t skerry:cpu .    drivers, workers and servers
#   docker build -f infra/Dockerfile --target gpu -t skerry:gpu .    the same, and vLLM
# The wheels of torch and vLLM bring their CUDA libraries, and the container runtime brings the driver.

FROM python:3.11-slim-bookworm AS base
SHELL ["/bin/bash", "-o", "pipefail", "-c"]
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home skerry \
    && install -d -o skerry -g skerry /cache /scratch

# vLLM pins its own torch and transformers, so it gets an environment of its own.
FROM base AS vllm
RUN python -m venv /opt/vllm \
    && /opt/vllm/bin/pip install --no-cache-dir "vllm>=0.33,<0.34"

# Apart from skerry itself, so that a change to the source does not install torch again.
FROM base AS dependencies
WORKDIR /opt/requirements
COPY pyproject.toml infra/constraints.txt ./
RUN python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' \
        > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt \
        boto3 prefect-docker prefect-kubernetes prime-runs psycopg2-binary wandb

FROM dependencies AS cpu
RUN --mount=type=bind,target=/source,rw pip install --no-cache-dir --no-deps /source
ENV SKERRY_CONTAINER=1 \
    SKERRY_HOME=/cache/skerry \
    HF_HOME=/cache/huggingface \
    TMPDIR=/scratch \
    PYTHONUNBUFFERED=1 \
    DO_NOT_TRACK=1 \
    HF_HUB_DISABLE_TELEMETRY=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    VLLM_NO_USAGE_STATS=1
# A number, which Kubernetes can tell from root.
USER 1000
WORKDIR /home/skerry
# Something must reap the processes that a killed torchrun or vLLM leaves.
ENTRYPOINT ["tini", "--"]
CMD ["skerry", "--help"]

FROM cpu AS gpu
USER 0
# Triton and torch.compile build their kernels at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libnuma1 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=vllm /opt/vllm /opt/vllm
# Last on PATH, so that python, torchrun and prefect stay skerry's.
ENV PATH=$PATH:/opt/vllm/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    VLLM_CACHE_ROOT=/cache/vllm
USER 1000
