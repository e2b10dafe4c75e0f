# A whole fleet on one machine. docs/deploying.md says how to make the .env file that it needs.
name: fanfold

x-urls: &urls
  FANFOLD_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in deploy/.env}@redis:6379
  FANFOLD_AMQP_URL: amqp://fanfold:${RABBITMQ_PASSWORD:?set it in deploy/.env}@rabbitmq:5672

x-fanfold: &fanfold
  build: {context: .., dockerfile: deploy/Dockerfile}
  volumes: ["./config:/etc/fanfold:ro"]
  read_only: true
  cap_drop: [ALL]
  restart: unless-stopped
  depends_on:
    redis: {condition: service_healthy}
    rabbitmq: {condition: service_healthy}

services:
  orchestrator:
    <<: *fanfold
    command: [orchestrator, --listen, "0.0.0.0:9400"]
    environment:
      <<: *urls
      FANFOLD_API_TOKEN: ${FANFOLD_API_TOKEN:?set it in deploy/.env}
    ports: ["127.0.0.1:9400:9400"]

  worker:
    <<: *fanfold
    command: [worker, --listen, "0.0.0.0:9400"]
    environment:
      <<: *urls
      OPENAI_API_KEY: ${OPENAI_API_KEY:-}
    # Longer than the default timeout of a call, so that draining finishes what is held.
    stop_grace_period: 11m
    deploy: {replicas: 2}

  redis:
    image: redis:8-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory, 2gb, --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck: {test: [CMD-SHELL, "redis-cli ping | grep -q PONG"], interval: 2s, retries: 60}
    volumes: ["redis:/data"]
    ports: ["127.0.0.1:6379:6379"]
    restart: unless-stopped

  rabbitmq:
    image: rabbitmq:4-alpine
    hostname: rabbitmq
    environment:
      RABBITMQ_DEFAULT_USER: fanfold
      RABBITMQ_DEFAULT_PASS: ${RABBITMQ_PASSWORD}
    # The command-line tools would write an Erlang cookie as root while the server is starting.
    healthcheck: {test: [CMD, nc, -z, 127.0.0.1, "5672"], interval: 2s, retries: 60}
    volumes: ["rabbitmq:/var/lib/rabbitmq"]
    ports: ["127.0.0.1:5672:5672"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it in deploy/.env}
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/fanfold.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/fanfold.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/fanfold.json:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

volumes: {redis: {}, rabbitmq: {}, prometheus: {}}
