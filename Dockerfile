# docker buildx build --platform linux/amd64,linux/arm64 --tag REGISTRY/soci-proxy:0.2.0 --push .
# The agent runs on the nodes' own glibc, so the builder's must be old.
ARG BUILDER=docker.io/library/rust:1.95-bookworm
# glibc, CA certificates, and no shell.
ARG BASE=gcr.io/distroless/cc-debian13

FROM ${BUILDER} AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path . --root /out && mkdir /out/cache

FROM ${BASE}
COPY --from=build /out/bin/soci-proxy /usr/local/bin/soci-proxy
COPY --from=build --chown=65532:65532 /out/cache /var/cache/soci-proxy
USER 65532:65532
# Nothing else is written, so the root can be read-only.
VOLUME /var/cache/soci-proxy
ENV SOCI_PROXY_CACHE_DIR=/var/cache/soci-proxy SOCI_PROXY_LISTEN=:5000 SOCI_PROXY_ADMIN_LISTEN=:5001
EXPOSE 5000 5001
ENTRYPOINT ["/usr/local/bin/soci-proxy"]
CMD ["serve"]
