# The REPL, or a script, on the GPU. The base image brings NVRTC, cuBLAS, cuDNN, cuSOLVER and cuFFT; the host, the driver.
#   docker build -f tool/docker/run-cuda.Dockerfile -t tycho-cuda . && docker run --rm --gpus all tycho-cuda doctor
FROM nvidia/cuda:13.0.1-cudnn-runtime-ubuntu24.04
# The bundle has the other libraries.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libcairo2 libcurl4 libssl3 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=tycho-build /opt/tycho /opt/tycho
WORKDIR /work
ENTRYPOINT ["/opt/tycho/tool/run"]
