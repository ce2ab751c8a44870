{{/* (list $ component port peers). With no peers, nothing gets in. */}}
{{- define "rescind.admit" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "rescind.metadata" (slice . 0 2) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "rescind.selector" (slice . 0 2) | nindent 6 }}
  {{- if last . }}
  ingress:
    - from: {{ toJson (last .) }}
      ports: [{port: {{ index . 2 }}}]
  {{- end }}
{{- end }}

{{- define "rescind.peer" -}}
{{- dict "podSelector" (dict "matchLabels" (include "rescind.selector" . | fromYaml)) | toJson -}}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{- $clients := .Values.networkPolicy.clients }}
{{- $scrapers := .Values.networkPolicy.scrapers }}
{{- $redis := .Values.redis.external }}
{{- $nats := .Values.nats.external }}
{{- $admitted := dict "gate" (list 8080 (concat $clients $scrapers)) "reconciler" (list 8080 $scrapers) }}
{{- if not $redis.addresses }}
{{- $planes := list (include "rescind.peer" (list . "gate") | fromJson) (include "rescind.peer" (list . "reconciler") | fromJson) }}
{{- $_ := set $admitted "redis" (list 6379 $planes) }}
{{- end }}
{{- if not $nats.addresses }}
{{- $_ := set $admitted "nats" (list 4222 (append $clients (include "rescind.peer" (list . "") | fromJson))) }}
{{- end }}
{{- range $component, $rule := $admitted }}
---
{{ include "rescind.admit" (concat (list $ $component) $rule) }}
  policyTypes: [Ingress]
{{- end }}

{{- range $component, $pool := include "rescind.pools" . | fromJson }}
---
{{ include "rescind.admit" (list $ $component 8080 $scrapers) }}
  {{- if $pool.restrictEgress }}
  policyTypes: [Ingress, Egress]
  egress:
    - to: [{namespaceSelector: {}}]
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- if $nats.addresses }}
    - ports:
        {{- range $nats.addresses }}
        - port: {{ splitList ":" . | last }}
        {{- end }}
    {{- else }}
    - to: [{{ include "rescind.peer" (list $ "nats") }}]
      ports: [{port: 4222}]
    {{- end }}
    {{- range $pool.egress }}
    - {{ toJson . }}
    {{- end }}
  {{- else if $redis.addresses }}
  policyTypes: [Ingress, Egress]
  # A policy cannot name a host, so an external Redis is known by its ports.
  egress:
    - ports:
        - protocol: UDP
        {{- $from := 1 }}
        {{- range append (include "rescind.redisPorts" $ | splitList " ") "65536" }}
        {{- if gt (atoi .) (int $from) }}
        - {port: {{ $from }}, endPort: {{ sub (atoi .) 1 }}}
        {{- end }}
        {{- $from = add1 (atoi .) }}
        {{- end }}
    {{- range $pool.egress }}
    - {{ toJson . }}
    {{- end }}
  {{- else }}
  policyTypes: [Ingress]
  {{- end }}
{{- end }}
{{- end }}
