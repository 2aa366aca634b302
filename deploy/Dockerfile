# From the repository's root:
#   docker build -f deploy/Dockerfile --target gateway|worker|worker-gpu .

FROM python:3.11-slim-bookworm AS wheel
# Debian keeps only the latest version of a package, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheels .

# Dependencies come before the wheel, so that a change to the source does not fetch them again.
FROM python:3.11-slim-bookworm AS environment
RUN python -m venv /opt/seedspec
ENV PATH=/opt/seedspec/bin:$PATH
WORKDIR /source
COPY pyproject.toml constraints.txt deploy/requirements.py ./

FROM environment AS gateway-environment
RUN python requirements.py gateway > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir --no-deps /wheels/*.whl

FROM environment AS worker-environment
# PyTorch's default build has CUDA. An index of CPU builds makes the image several GB smaller.
ARG PIP_EXTRA_INDEX_URL
RUN python requirements.py worker > requirements.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt
COPY --from=wheel /wheels /wheels
RUN pip install --no-cache-dir --no-deps /wheels/*.whl

FROM python:3.11-slim-bookworm AS runtime
RUN useradd --uid 10001 --create-home seedspec \
    && install --directory --owner 10001 --group 10001 /models /updates
ENV PATH=/opt/seedspec/bin:$PATH HF_HOME=/models PYTHONUNBUFFERED=1
USER 10001
ENTRYPOINT ["seedspec"]

FROM runtime AS gateway
COPY --from=gateway-environment /opt/seedspec /opt/seedspec
EXPOSE 8000 50051
CMD ["gateway"]

FROM runtime AS worker
COPY --from=worker-environment /opt/seedspec /opt/seedspec
EXPOSE 50052 50053
CMD ["verify"]

# Triton compiles a launcher for each kernel at run time.
FROM worker AS worker-gpu
USER 0
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRITON_CACHE_DIR=/tmp/triton
# GKE mounts the driver here, and leaves it to the image to find libcuda.so.1 and nvidia-smi.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
USER 10001
