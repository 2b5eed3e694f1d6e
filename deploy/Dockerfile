# The service alone, which needs no torch. From the repository's root:
#   docker build --file deploy/Dockerfile --tag swapstore .

FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY LICENSE README.md pyproject.toml setup.py ./
COPY native native
COPY swapstore swapstore
RUN python -m venv /opt/swapstore \
    && /opt/swapstore/bin/pip install cffi msgspec numpy prometheus-client pydantic rich typer xxhash \
    && /opt/swapstore/bin/pip install --no-deps .

FROM python:3.12-slim-bookworm
RUN apt-get update && apt-get install --yes --no-install-recommends libaio1 \
    && rm -r /var/lib/apt/lists/* \
    && install --directory --owner 1000 --group 1000 /nvme /run/swapstore
COPY --from=build /opt/swapstore /opt/swapstore
USER 1000:1000
ENTRYPOINT ["/opt/swapstore/bin/swapstore"]
CMD ["serve", "--nvme-path", "/nvme", "--socket", "/run/swapstore/socket"]
