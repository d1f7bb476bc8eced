# Runs the specs; arguments go to tool/test.
#   docker build -f tool/docker/test.Dockerfile -t tycho-test . && docker run --rm tycho-test
FROM tycho-build
ENTRYPOINT ["tool/test"]
