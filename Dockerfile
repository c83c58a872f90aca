ARG PYTHON=3.12

FROM python:${PYTHON}-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN OCTAVO_BUILD_KERNELS=on pip wheel --no-deps --wheel-dir /wheels /source

FROM python:${PYTHON}-slim
# Triton compiles a small C module when it first runs on a GPU.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*
# Any pip arguments will do. It has a layer of its own, so that a change of Octavo does not fetch it again.
ARG TORCH=torch
RUN pip install --no-cache-dir ${TORCH}
COPY --from=build /wheels /wheels
RUN pip install --no-cache-dir /wheels/*.whl

# The folder exists so that a volume mounted on it belongs to the user.
RUN useradd --create-home --uid 1000 octavo
USER octavo
WORKDIR /home/octavo
RUN mkdir --parents .cache/huggingface

# A published port does not reach the container's loopback address.
ENV OCTAVO_HOST=0.0.0.0
EXPOSE 8000
ENTRYPOINT ["octavo", "serve"]
