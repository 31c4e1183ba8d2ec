# Build in the root of the clone. The defaults are for a CPU, and docs/deployment.md has the arguments for a GPU.
ARG BASE=python:3.12-slim
FROM ${BASE}

# Only this index has torch without CUDA. If it is empty, pip uses its usual one.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
WORKDIR /src
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

COPY pyproject.toml README.md LICENSE ./
COPY src src
COPY kernels kernels
COPY engine engine
COPY actors actors
COPY bin bin
RUN pip install --no-cache-dir --constraint constraints.txt . \
    && useradd --uid 1000 --create-home --home-dir /data chairlift

# Downloaded models, compiled kernels, logs and the prefix cache go under the home folder.
USER 1000
WORKDIR /data
ENV HOME=/data CHAIRLIFT_HOST=0.0.0.0
VOLUME /data
EXPOSE 8000
ENTRYPOINT ["chairlift", "serve"]
