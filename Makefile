SERVERS = rabbitmq-server redis-server

.PHONY: build test lint demo simulate chaos bench

build:
	cargo build --release --locked

test: lint
	scripts/install-tools $(SERVERS) openssl
	cargo test --workspace --locked -- --test-threads 4

lint:
	scripts/install-tools shellcheck lua-check
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	shellcheck scripts/* .ci/run
	luacheck --quiet common/src/store/redis/lua

demo: build
	scripts/install-tools $(SERVERS)
	scripts/demo

simulate:
	SEEDS=100000 cargo test --release --locked --test simulation faults::

chaos:
	scripts/install-tools $(SERVERS)
	CHAOS_ITEMS=100000 CHAOS_KILLS=100 cargo test --release --locked --test product chaos -- --nocapture

bench: build
	scripts/install-tools $(SERVERS)
	cargo run --release --locked --manifest-path bench/Cargo.toml -- $(ONLY)
