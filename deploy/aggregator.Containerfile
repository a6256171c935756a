# The aggregator. Build it from the repository's root, as docs/guides/deploy.md shows.
FROM python:3.11-slim

COPY . /src
RUN pip install --no-cache-dir --root-user-action=ignore "/src[postgres]"
RUN install -d -o 10001 -g 10001 -m 700 /state

USER 10001:10001
VOLUME /state
# Devices, over TLS; then health and metrics, over plain HTTP.
EXPOSE 8765 8766
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD ["python", "/src/deploy/healthcheck.py", "http://127.0.0.1:8766/healthz"]
ENTRYPOINT ["aggregator", "serve", "--state", "/state", \
    "--listen", "0.0.0.0:8765", "--monitor", "0.0.0.0:8766"]
