{{/* JSON: each user's permissions, as `rescind token permissions` prints them. */}}
{{- define "rescind.natsUsers" -}}
{{- $users := dict "controlplane" (dict "publish" (list "rescind.>" "$JS.API.>") "subscribe" (list "rescind.>" "_INBOX.>")) -}}
{{- range $user, $own := merge (dict "root" (dict "tenant" "default")) (include "rescind.clients" . | fromJson) -}}
{{- $inbox := printf "rescind.inbox.%s.>" (sha256sum $user | trunc 24) -}}
{{- $events := printf "rescind.events.%s.>" (sha256sum $own.tenant | trunc 24) -}}
{{- $_ := set $users $user (dict "publish" (list "rescind.calls" "rescind.findings.>") "subscribe" (list $inbox $events)) -}}
{{- end -}}
{{- toJson $users -}}
{{- end }}

{{- define "rescind.natsConfig" -}}
listen: "{{ .Values.listenAddress }}:4222"
http: "{{ .Values.listenAddress }}:8222"
jetstream {
  store_dir: "/data"
  # Left out, it is a share of what is free at start, which can be too little for a journal that has filled.
  max_file_store: {{ mul .Values.nats.storageGi 768 1024 1024 }}
  {{- with .Values.nats.syncInterval }}
  sync_interval: {{ quote . }}
  {{- end }}
}
authorization {
  users: [
    {{- range $user, $permissions := include "rescind.natsUsers" . | fromJson }}
    {
      user: {{ quote $user }}
      password: $PASSWORD_{{ upper $user | replace "-" "_" }}
      permissions: {{ toRawJson $permissions }}
    }
    {{- end }}
  ]
}
{{- end }}

{{- define "rescind.natsContainer" -}}
command: [nats-server, --config, /etc/nats/server.conf]
env:
  {{- range $user, $_ := include "rescind.natsUsers" . | fromJson }}
  {{- include "rescind.secretEnv" (list $ (print "PASSWORD_" (upper $user | replace "-" "_")) (print $user "-nats-password")) | nindent 2 }}
  {{- end }}
ports:
  - {name: nats, containerPort: 4222}
  - {name: monitor, containerPort: 8222}
# Its streams are recovered; it takes clients; it is running.
startupProbe:
  httpGet: {path: /healthz, port: monitor}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 300
readinessProbe:
  httpGet: {path: "/healthz?js-server-only=true", port: monitor}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}
  timeoutSeconds: 5
  failureThreshold: 6
resources: {{ toJson .Values.nats.resources }}
{{- end }}

{{- if not .Values.nats.external.addresses }}
{{ include "rescind.server" (dict
  "root" . "component" "nats" "values" .Values.nats "port" 4222
  "config" (include "rescind.natsConfig" .) "container" (include "rescind.natsContainer" .)) }}
{{- end }}
