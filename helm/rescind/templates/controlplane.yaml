{{- $redis := .Values.redis.external }}
{{- $nats := .Values.nats.external }}
{{- define "rescind.planeEnv" -}}
{{ include "rescind.redisEnv" . }}
{{ include "rescind.natsEnv" (list . "RESCIND_NATS_URL" "controlplane" .Values.nats.external.certSecret) }}
{{ include "rescind.secretEnv" (list . "RESCIND_ROOT_TOKEN" "root-token") }}
- name: RESCIND_PREVIOUS_ROOT_TOKEN
  valueFrom:
    secretKeyRef: {name: {{ include "rescind.secret" . | quote }}, key: previous-root-token, optional: true}
{{- end }}

{{- $forwarded := print (empty .Values.gate.tlsSecret | ternary "http" "https") "://localhost:8080" }}
{{- $console := .Values.publicUrl | default (.Values.ingress.enabled | ternary (print "https://" .Values.ingress.host) $forwarded) }}
{{- range $role := list "gate" "reconciler" }}
{{- $own := get $.Values $role }}
{{- $args := list "serve" "--role" $role "--partitions" (int $.Values.partitions | toString) }}
{{- $args = concat $args (list "--journal-megabytes" (int $.Values.journal.megabytes | toString) "--journal-days" (toString $.Values.journal.days)) }}
{{- if ne (toString $redis.confirmations) "online" }}
{{- $args = concat $args (list "--replicas" (toString $redis.confirmations)) }}
{{- end }}
{{- $args = concat $args (list "--public-url" $console) }}
{{- range ($.Values.webhooks).allow }}
{{- $args = concat $args (list "--webhook-allow" .) }}
{{- end }}
{{- if $own.tlsSecret }}
{{- $args = concat $args (list "--tls-cert" "/etc/rescind/https/tls.crt" "--tls-key" "/etc/rescind/https/tls.key") }}
{{- end }}
{{- with ($own.retention).after }}
{{- $args = concat $args (list "--retain" . "--archive" ($own.retention.discard | ternary "none" "/var/lib/rescind/archive")) }}
{{- end }}
{{- $files := dict "redis-ca" $redis.caSecret "redis-cert" $redis.certSecret "https" $own.tlsSecret }}
{{- $files = merge $files (include "rescind.natsFiles" (list $ "controlplane" $nats.certSecret) | fromJson) }}
{{- /* A gate lingers until the Service has dropped it. Either then has 5 s to answer what it took, and 15 to close. */}}
{{- $linger := eq $role "gate" | ternary 5 0 }}
---
{{ include "rescind.deployment" (dict
  "root" $ "component" $role "values" $own "image" (include "rescind.image" $) "args" $args
  "env" (include "rescind.planeEnv" $) "files" $files "https" $own.tlsSecret "archive" ($own.retention).archiveClaim
  "started" "/readyz" "linger" $linger "grace" (add $linger 5 15)) }}
{{- end }}

{{- if .Values.gate.autoscaling.enabled }}
---
{{ include "rescind.autoscaler" (list . "gate" .Values.gate.autoscaling) }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .Values.gate.autoscaling.cpuPercent }}}
{{- end }}
