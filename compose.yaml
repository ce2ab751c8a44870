# Rescind on one machine. docs/deployment/install.md says how to write the .env file that this needs.
name: rescind

x-service: &service
  restart: unless-stopped
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  rescind:
    <<: *service
    build: .
    command: [serve, --http, "0.0.0.0:8080"]
    environment:
      RESCIND_REDIS_URL: redis://:${REDIS_PASSWORD:?see docs/deployment/install.md}@redis:6379
      RESCIND_NATS_URL: nats://controlplane:${CONTROLPLANE_PASSWORD:?see docs/deployment/install.md}@nats:4222
      RESCIND_ROOT_TOKEN: ${ROOT_TOKEN:?see docs/deployment/install.md}
      # For the links in notifications, and the private networks that webhooks may be sent to.
      RESCIND_PUBLIC_URL: ${PUBLIC_URL:-http://127.0.0.1:8080}
      RESCIND_WEBHOOK_ALLOW: ${WEBHOOK_ALLOW:-}
    ports: ["127.0.0.1:8080:8080"]
    networks: [default, store]
    tmpfs: [/tmp]
    stop_grace_period: 20s
    depends_on:
      redis: {condition: service_healthy}
      nats: {condition: service_started}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/readyz', timeout=4)"]
      interval: 5s
      start_period: 60s

  redis:
    <<: *service
    image: redis:8.2-alpine
    user: redis
    # The password goes in on standard input, since any user of the machine can read a command line.
    entrypoint:
      - sh
      - -c
      - |
        exec redis-server - <<END
        bind 0.0.0.0
        port 6379
        dir /data
        appendonly yes
        appendfsync always
        maxmemory-policy noeviction
        save ""
        # Or a backup that redis-cli writes to its output ends with a marker, and cannot be restored.
        repl-diskless-sync no
        requirepass "$$REDISCLI_AUTH"
        END
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?see docs/deployment/install.md}
    # Workers that you add to this file are not on this network.
    networks: [store]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, sh, -c, "redis-cli -p 6379 ping | grep -q PONG"]
      interval: 2s
      start_period: 5m

  nats:
    <<: *service
    image: nats:2.11-alpine
    # Compose cannot put an inline config into a read-only container.
    read_only: false
    entrypoint: [nats-server, --config, /etc/rescind/nats.conf]
    environment:
      CONTROLPLANE_PASSWORD: ${CONTROLPLANE_PASSWORD:?see docs/deployment/install.md}
      APP_PASSWORD: ${APP_PASSWORD:?see docs/deployment/install.md}
      WORKER_PASSWORD: ${WORKER_PASSWORD:?see docs/deployment/install.md}
    ports: ["127.0.0.1:4222:4222"]
    configs: [{source: nats, target: /etc/rescind/nats.conf}]
    volumes: ["nats:/data"]

configs:
  nats:
    # The permissions are those of `rescind token permissions`, for the tenant `default`.
    content: |
      listen: "0.0.0.0:4222"
      jetstream {
        store_dir: "/data"
        sync_interval: "always"
      }
      authorization {
        users: [
          {
            user: "controlplane"
            password: $$CONTROLPLANE_PASSWORD
            permissions: {
              publish: ["rescind.>", "$$JS.API.>"]
              subscribe: ["rescind.>", "_INBOX.>"]
            }
          }
          {
            user: "app"
            password: $$APP_PASSWORD
            permissions: {
              publish: ["rescind.calls", "rescind.findings.>"]
              subscribe: ["rescind.inbox.a172cedcae47474b615c54d5.>", "rescind.events.37a8eec1ce19687d132fe290.>"]
            }
          }
          {
            user: "worker"
            password: $$WORKER_PASSWORD
            permissions: {
              publish: ["rescind.calls", "rescind.findings.>"]
              subscribe: ["rescind.inbox.87eba76e7f3164534045ba92.>", "rescind.events.37a8eec1ce19687d132fe290.>"]
            }
          }
        ]
      }

networks:
  store: {internal: true}

volumes:
  redis:
  nats:
