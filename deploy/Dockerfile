# From the repository's root: docker build -f deploy/Dockerfile -t fanfold .
FROM rust:1.100-slim-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

# A worker needs /bin/sh, to end its children if it is killed, and an init process, to reap theirs.
FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates tini && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/target/release/fanfold /usr/local/bin/fanfold
USER 65532:65532
ENV FANFOLD_CONFIG=/etc/fanfold/fanfold.toml FANFOLD_LOG_FORMAT=json
EXPOSE 9400
ENTRYPOINT ["tini", "--", "fanfold"]
