{{- define "rescind.redisConfig" -}}
{{- /* Redis's :: is IPv6 alone, and the probe's redis-cli goes to 127.0.0.1. */ -}}
bind {{ eq .Values.listenAddress "[::]" | ternary ":: 127.0.0.1" .Values.listenAddress }}
port 6379
dir /data
# A reply must mean that the write is on disk, and no key may vanish to make room.
appendonly yes
appendfsync always
maxmemory {{ int .Values.redis.maxmemoryMi }}mb
maxmemory-policy noeviction
save ""
# Or `redis-cli --rdb -` ends a backup with a marker, and Redis refuses to start from it.
repl-diskless-sync no
{{- end }}

{{- define "rescind.redisContainer" -}}
# The password goes in on standard input, since a command line can be read from the node.
command:
  - sh
  - -c
  - |
    exec redis-server /etc/redis/server.conf - <<END
    requirepass "${REDISCLI_AUTH:?}"
    END
env:
  {{- include "rescind.secretEnv" (list . "REDISCLI_AUTH" "redis-password") | nindent 2 }}
ports:
  - {name: redis, containerPort: 6379}
# It listens while it loads its data, and answers PONG once it has.
startupProbe:
  tcpSocket: {port: redis}
  periodSeconds: 2
  failureThreshold: 60
readinessProbe:
  exec:
    command: [sh, -c, "redis-cli -p 6379 ping | grep -q PONG"]
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 5
livenessProbe:
  tcpSocket: {port: redis}
  failureThreshold: 6
resources:
  requests: {cpu: {{ quote .Values.redis.cpu }}, memory: {{ mul 2 .Values.redis.maxmemoryMi }}Mi}
  limits: {memory: {{ mul 2 .Values.redis.maxmemoryMi }}Mi}
{{- end }}

{{- if not .Values.redis.external.addresses }}
{{ include "rescind.server" (dict
  "root" . "component" "redis" "values" .Values.redis "port" 6379
  "config" (include "rescind.redisConfig" .) "container" (include "rescind.redisContainer" .)) }}
{{- end }}
