# The REPL, or a script, on the CPU. It holds no compiler.
#   docker build -f tool/docker/run-cpu.Dockerfile -t tycho . && docker run --rm -it -v "$PWD:/work" tycho
FROM debian:12-slim
# The bundle has the other libraries.
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libcairo2 libcurl4 libssl3 ncurses-base \
    && rm -rf /var/lib/apt/lists/*
COPY --from=tycho-build /opt/tycho /opt/tycho
WORKDIR /work
ENTRYPOINT ["/opt/tycho/tool/run"]
