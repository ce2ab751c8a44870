{{/* Short enough to leave room for a pool's name, or a StatefulSet's revision. */}}
{{- define "rescind.name" -}}
{{- $name := contains "rescind" .Release.Name | ternary .Release.Name (printf "%s-rescind" .Release.Name) | replace "." "-" -}}
{{- /* A Service's name cannot begin with a digit. */ -}}
{{- $name = regexReplaceAll "^[0-9]" $name "r${0}" -}}
{{- if gt (len $name) 32 -}}
{{- printf "%s-%s" (trunc 25 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "rescind.secret" -}}
{{- .Values.credentials.existingSecret | default (printf "%s-credentials" (include "rescind.name" .)) -}}
{{- end -}}

{{- define "rescind.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) -}}
{{- end -}}

{{/* These take (list $ component). With "" for a component, it is the whole release. */}}
{{- define "rescind.selector" -}}
app.kubernetes.io/name: rescind
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end -}}

{{- define "rescind.labels" -}}
{{ include "rescind.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{- define "rescind.metadata" -}}
name: {{ include "rescind.name" (first .) }}{{ with last . }}-{{ . }}{{ end }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "rescind.labels" . | nindent 2 }}
{{- end -}}

{{/* JSON: every worker pool and gateway with its defaults filled in, by component. */}}
{{- define "rescind.pools" -}}
{{- $pools := dict -}}
{{- range $role, $given := dict "worker" .Values.workers "gateway" .Values.gateways -}}
{{- range $name, $pool := $given -}}
{{- if $pool -}}
{{- $whole := mergeOverwrite (deepCopy $.Values.poolDefaults) (deepCopy $pool) (dict "role" $role) -}}
{{- $_ := set $pools (printf "%s-%s" $role $name) $whole -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $pools -}}
{{- end -}}

{{/* JSON: whoever has a registered token and a NATS user. The Secret has NAME-token and NAME-nats-password. */}}
{{- define "rescind.clients" -}}
{{- $app := dict "role" "owner" "tenant" "default" -}}
{{- $test := dict "role" "admin" "tenant" "rescind-test" -}}
{{- $clients := dict "app" $app "test" $test -}}
{{- range $name, $backend := .Values.backends -}}
{{- if $backend -}}
{{- $_ := set $clients (print "backend-" $name) (merge (dict "role" "worker" "turns" true) (deepCopy $backend) (dict "tenant" "default")) -}}
{{- end -}}
{{- end -}}
{{- merge $clients (include "rescind.pools" . | fromJson) | toJson -}}
{{- end -}}

{{- /* The seconds that a pool's pod is given to stop. */ -}}
{{- define "rescind.poolGrace" -}}
{{- add .effectTimeoutSeconds .drainSeconds (eq .role "worker" | ternary .stopWindowSeconds 0) -}}
{{- end -}}
