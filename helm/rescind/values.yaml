# docs/deployment/install.md and operate.md explain these. values-production.yaml is an example with
# external servers.

image:
  # Required. Build the Dockerfile, and push it where the cluster can pull it.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

credentials:
  # A Secret of your own with every key; if empty, one is generated once and kept.
  # Needed with external servers, and wherever the chart is rendered without a cluster, as by Argo CD.
  existingSecret: ""

# The text of the default tenant's policy: --set-file policy=policy.yaml. If empty, the policy is left alone.
policy: ""

# The same on every replica, and fixed at the first start.
partitions: 16
journal:
  megabytes: 1024
  days: 7

# "[::]" if a pod's first address is IPv6. The gate and the probes then take no IPv4.
listenAddress: 0.0.0.0
# For the gate, the reconciler, workers and gateways, such as OTEL_EXPORTER_OTLP_ENDPOINT. No secrets here.
# A part's own `env` takes the place of one with the same name.
env:
  - {name: RESCIND_LOG_FORMAT, value: json}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

# The gate, the reconciler, Redis, NATS and each pool also take nodeSelector, tolerations, affinity,
# priorityClassName, podAnnotations and podLabels. All but Redis and NATS take env, envFrom, volumes,
# volumeMounts, extraArgs, serviceAccountName and topologySpreadConstraints.
gate:
  replicas: 2
  # A replica is one process, and uses one core at most.
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 512Mi}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 8, cpuPercent: 70}
  # A kubernetes.io/tls Secret, with which the gate serves HTTPS itself.
  tlsSecret: ""

reconciler:
  replicas: 2
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 512Mi}
  retention:
    # Such as 30d. It needs either a claim that all replicas can write to, or discard.
    after: ""
    archiveClaim: ""
    discard: false

service:
  type: ClusterIP
  port: 8080
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  # TLS ends in front of the ingress controller, as at a cloud load balancer.
  tlsElsewhere: false
  annotations: {}

# Where people reach the console, for the links in notifications. If empty, it is the Ingress's host, or else
# localhost:8080, which is right for `kubectl port-forward`.
publicUrl: ""
webhooks:
  # Private networks that any tenant's webhooks may be sent to, such as 10.1.2.3/32. Keep them narrow.
  allow: []

# Pools by name. Each has a token and a NATS user of its own, and takes what `poolDefaults` has.
workers: {}
#  shop:
#    image: YOUR-REGISTRY/shop:1.4      # has `rescind` on its PATH
#    target: shop:worker
#    grants: [{effect: charge, remote: true}]
gateways: {}
#  payments:
#    image: YOUR-REGISTRY/payments:2.0
#    target: payments:effects
#    grants: [{effect: charge}]
#    envFrom: [{secretRef: {name: bank}}]

# Chat backends by name, which you deploy yourself. Each gets a NATS user, and a worker's token that may start turns.
backends: {}
#  chat:
#    grants: [{effect: refund}]         # and optionally tenant, class and observeOnly

poolDefaults:
  replicas: 2
  tenant: default
  # Each has an effect, and may have a target and `remote`. The effect "*" is any.
  grants: []
  # What a policy may certify its token as.
  class: ""
  # A worker's: its token may start and stop the turns of conversations.
  turns: false
  # A worker's; these take the place of those in its code.
  concurrency: 100
  stopWindowSeconds: 10
  # The longest `timeout` of any of its effects.
  effectTimeoutSeconds: 30
  # For its last reports, and to exit. The grace period is the sum of these three.
  drainSeconds: 20
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  # A worker's, by queued and running tasks. It needs `monitoring` and an external metrics adapter.
  autoscaling: {enabled: false, minReplicas: 1, maxReplicas: 10}
  # With restrictEgress it reaches DNS, NATS and what these NetworkPolicy rules allow, and nothing else.
  restrictEgress: false
  egress: []
  # A kubernetes.io/tls Secret, if an external NATS asks for a client certificate.
  natsCertSecret: ""

redis:
  image: redis:8.2-alpine
  # The container's limit is twice this, for stops past the limit and for rewriting the append-only file.
  maxmemoryMi: 512
  cpu: 250m
  storageGi: 8
  storageClass: ""
  # With addresses, no Redis is run here.
  external:
    # HOST:PORT of the primary, of the sentinels, or of some of the Cluster's nodes.
    addresses: []
    mode: standalone
    sentinelName: ""
    # The sentinels ask for the Secret's redis-sentinel-password.
    sentinelAuth: true
    username: ""
    # Replicas that must confirm a write; "online" is all that are.
    confirmations: online
    tls: true
    # A Secret with ca.crt, and a kubernetes.io/tls Secret for a client certificate.
    caSecret: ""
    certSecret: ""
    # Closed to pools, with those in `addresses`: the ports that its other nodes listen on.
    ports: [6379]

nats:
  image: nats:2.11-alpine
  # One server has no copy to fall back on after a power cut. Empty leaves NATS's own two minutes.
  syncInterval: always
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  storageGi: 4
  storageClass: ""
  # With addresses, no NATS is run here.
  external:
    addresses: []
    # Put before each user's name.
    userPrefix: ""
    # With `creds`, the Secret has USER-nats-creds in place of each USER-nats-password: a credentials file,
    # an NKey seed or a bearer JWT.
    auth: password
    tls: true
    caSecret: ""
    # For the control plane, the provisioning job and the test. Pools have their own.
    certSecret: ""

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the gate and NATS: your applications and the ingress controller.
  # A controller on the host's network, or a load balancer's callers, take an ipBlock.
  clients: [{podSelector: {}}]
  # Peers that may scrape metrics. Those of the gate share its port.
  scrapers: []

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  rules: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # What your Prometheus selects by.
  labels: {}
  # For scraping a gate that has a tlsSecret.
  tlsConfig: {}

# Hazards that the chart refuses unless you accept them by name.
accept:
  # Passwords and tokens cross the network unencrypted, to an external server or a load balancer.
  plainText: false
  # A failover of Redis may lose acknowledged writes, which the journal must then restore.
  unconfirmedWrites: false
