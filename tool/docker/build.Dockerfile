# Builds Tycho and packs its bundle, which the other images start from. From the repository's root:
#   docker build -f tool/docker/build.Dockerfile -t tycho-build .
FROM debian:12
RUN apt-get update && apt-get install -y --no-install-recommends git
WORKDIR /src/tycho
COPY . .
RUN tool/bundle --data && tar -C /opt -xf dist/tycho.tar.xz
