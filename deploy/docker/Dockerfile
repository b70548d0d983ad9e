# Both images, from the top of a checkout:
#   docker build -f deploy/docker/Dockerfile --target cpu -t treadle-cpu .
#   docker build -f deploy/docker/Dockerfile --target cuda -t treadle-cuda .
ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/treadle/bin:$PATH
COPY requirements/serve.txt /source/
RUN python -m venv /opt/treadle && pip install --no-deps --only-binary :all: -r /source/serve.txt

# The kernels choose their instruction set at run time, so the image does not depend on the CPU that built it.
FROM dependencies AS cpu-build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY LICENSE README.md pyproject.toml setup.py ./
COPY src src
COPY daemon daemon
COPY kernels kernels
COPY workers workers
RUN pip install --no-deps . && pip check && treadle --version

# NVRTC and the runtime come as wheels, and the driver from the host, so there is no need for a CUDA base image.
FROM cpu-build AS cuda-build
COPY deploy/docker/cuda.txt ./
RUN pip install --no-deps --only-binary :all: -r cuda.txt && pip check

FROM ${BASE} AS runtime
RUN apt-get update && apt-get install -y --no-install-recommends tini && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 10001 treadle \
    && useradd --uid 10001 --gid 10001 --home-dir /cache --no-create-home --shell /usr/sbin/nologin treadle \
    && install -d -o treadle -g treadle /cache
COPY deploy/docker/health.py /opt/health.py
# Only /cache and /tmp are written to. A cluster node's record is in /tmp, since containers may share one cache.
# The daemon listens on every address, so it starts only with a key or --allow-anonymous.
ENV PATH=/opt/treadle/bin:$PATH HOME=/cache XDG_CACHE_HOME=/cache XDG_STATE_HOME=/tmp/state TREADLE_HOST=0.0.0.0
ENV TREADLE_USAGE_FILE=/cache/usage.sqlite3
USER 10001:10001
WORKDIR /cache
VOLUME /cache
EXPOSE 8080
# The first start may have a large model to download.
HEALTHCHECK --interval=15s --timeout=10s --start-period=60m CMD ["python", "-I", "-S", "/opt/health.py"]
ENTRYPOINT ["tini", "-s", "--", "treadle"]
CMD ["serve"]

FROM runtime AS cuda
# The last is where some Kubernetes services mount the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=13.0" LD_LIBRARY_PATH=/usr/local/nvidia/lib64
COPY --from=cuda-build /opt/treadle /opt/treadle

FROM runtime AS cpu
COPY --from=cpu-build /opt/treadle /opt/treadle
