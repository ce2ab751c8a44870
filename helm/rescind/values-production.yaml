# External Redis and NATS over TLS, with Secrets of your own. Copy it, put in your own names, and set
# image.repository. docs/deployment/install.md lists the Secret's keys and the NATS users.

credentials:
  existingSecret: rescind-credentials

redis:
  external:
    # Or `cluster`, with some of its nodes as the addresses and no sentinelName.
    mode: sentinel
    addresses: [sentinel-0.redis.example:26379, sentinel-1.redis.example:26379, sentinel-2.redis.example:26379]
    sentinelName: rescind
    caSecret: redis-ca

nats:
  external:
    addresses: [nats-0.nats.example:4222, nats-1.nats.example:4222, nats-2.nats.example:4222]
    caSecret: nats-ca

gate:
  autoscaling: {enabled: true, minReplicas: 3}
  resources:
    requests: {cpu: "1"}

ingress:
  enabled: true
  host: rescind.example
  tlsSecret: rescind-tls

networkPolicy:
  clients:
    - podSelector: {}
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: ingress}}
  scrapers:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}

monitoring: {serviceMonitor: true, rules: true, dashboard: true}
