# Every pod of a job: Ray, DeepSpeed, transformers and vLLM. CUDA's libraries come with the wheels.
ARG BASE=docker.io/library/debian:bookworm-slim
FROM $BASE

# On a GPU, Triton compiles its launchers as it runs. Without the RDMA libraries, NCCL quietly uses TCP.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 python3-venv python3-dev g++ libnuma1 \
        libibverbs1 ibverbs-providers librdmacm1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --create-home rljob \
    && python3 -m venv /opt/rljob
ENV PATH=/opt/rljob/bin:$PATH VIRTUAL_ENV=/opt/rljob SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt PYTHONUNBUFFERED=1
# GKE mounts the driver's libraries and nvidia-smi here, and runs no ldconfig. NVIDIA's runtime reads the capabilities.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# The libraries come first, so that a change to the source does not install them again.
WORKDIR /usr/src/rljob
COPY pyproject.toml requirements.lock ./
RUN pip install --no-cache-dir --constraint requirements.lock uv \
    && uv pip install --no-cache --compile-bytecode --constraint requirements.lock -r pyproject.toml --extra vllm --extra kernels
COPY . .
RUN uv pip install --no-cache --compile-bytecode --no-deps .

USER 1000
WORKDIR /home/rljob
CMD ["rljob", "--help"]
