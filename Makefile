SERVERS = rabbitmq-server redis-server
# The benchmark is a workspace of its own, so that its peers stay out of the default build.
BENCH = --locked --manifest-path bench/Cargo.toml --target-dir target

.PHONY: build test lint demo simulate chaos bench

build:
	cargo build --release --locked

test: lint
	scripts/install-tools $(SERVERS) curl openssl prometheus chromium
	cargo test --workspace --locked -- --test-threads 4

lint:
	cargo fmt --all --check
	cargo fmt --check --manifest-path bench/Cargo.toml
	cargo clippy --workspace --all-targets --locked -- -D warnings
	cargo clippy $(BENCH) -- -D warnings
	scripts/lint-others

demo: build
	scripts/install-tools $(SERVERS)
	scripts/demo

simulate:
	SEEDS=100000 cargo test --release --locked --test simulation faults::

chaos:
	scripts/install-tools $(SERVERS)
	CHAOS_ITEMS=100000 CHAOS_KILLS=100 cargo test --release --locked --test product chaos -- --nocapture

bench: build
	scripts/install-tools $(SERVERS) parallel python3-venv npm iproute2
	bench/peers/install
	bench/peers/install-tables
	cargo run --release $(BENCH) -- $(ONLY)
