# One device behind its HTTP API. Build it from the repository's root, as docs/guides/deploy.md shows.
FROM python:3.11-slim

COPY . /src
RUN pip install --no-cache-dir --root-user-action=ignore "/src[cpu,service]"
RUN install -d -o 10001 -g 10001 -m 700 /state

USER 10001:10001
VOLUME /state
# Since it listens beyond loopback, it serves TLS only.
EXPOSE 8770
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD ["python", "/src/deploy/healthcheck.py", "https://127.0.0.1:8770/healthz"]
ENTRYPOINT ["fcil-edge", "serve", "--state", "/state", "--listen", "0.0.0.0:8770"]
