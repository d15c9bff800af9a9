# The devel image has nvcc, for DeepSpeed's ops. Its CUDA must match the torch in requirements.txt.
# docs/clusters.md has the `docker run` lines.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Ubuntu drops old versions from its archive, so pinning these would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ibverbs-providers libibverbs1 python3-dev python3-venv \
        tesseract-ocr tesseract-ocr-eng \
    && rm -rf /var/lib/apt/lists/*

# The dependencies get a layer of their own, so that a change to the code does not download torch again.
WORKDIR /opt/trainyard
COPY requirements.txt requirements-extras.txt ./
RUN python3 -m venv /opt/venv \
    && grep -v '^-e' requirements.txt > pinned.txt \
    && /opt/venv/bin/pip install --no-cache-dir -r pinned.txt -r requirements-extras.txt
COPY . .
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps .

# Anyone may write to the two volumes, so that `docker run --user` works with any id.
RUN useradd --create-home --uid 10001 trainer \
    && install -d -m 1777 /cache /workspace
ENV PATH=/opt/venv/bin:$PATH \
    USER=trainer \
    XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRAINYARD_CACHE=/cache/trainyard \
    TORCH_EXTENSIONS_DIR=/cache/torch_extensions \
    TRITON_CACHE_DIR=/cache/triton
VOLUME ["/cache", "/workspace"]
USER 10001
WORKDIR /workspace

ENTRYPOINT ["trainyard"]
CMD ["--help"]
