{{- $name := include "rescind.name" . }}
{{- $labels := merge (include "rescind.labels" (list . "metrics") | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.serviceMonitor }}
{{- $schemes := empty .Values.gate.tlsSecret | ternary (list "http") (list "http" "https") }}
apiVersion: v1
kind: Service
metadata:
  {{- include "rescind.metadata" (list . "metrics") | nindent 2 }}
spec:
  clusterIP: None
  # A replica that has lost Redis is not ready, and is the one that has something to report.
  publishNotReadyAddresses: true
  # Of these, the pods that have a port by the name.
  selector:
    {{- include "rescind.selector" (list . "") | nindent 4 }}
  ports:
    {{- range $n, $scheme := $schemes }}
    - {name: {{ $scheme }}, port: {{ add 8080 $n }}, targetPort: {{ $scheme }}}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      {{- include "rescind.selector" (list . "metrics") | nindent 6 }}
  endpoints:
    {{- range $schemes }}
    - port: {{ . }}
      scheme: {{ . }}
      interval: 15s
      {{- if eq . "https" }}
      tlsConfig: {{ toJson $.Values.monitoring.tlsConfig }}
      {{- end }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: deployment
          replacement: {{ $name }}-$1
    {{- end }}
{{- end }}

{{- if .Values.monitoring.rules }}
{{- $own := printf "{namespace=%q, deployment=~\"%s-worker-.+\"}" .Release.Namespace $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  groups:
    {{- (.Files.Get "files/alerts.yaml" | fromYaml).groups | toYaml | nindent 4 }}
    - name: rescind-autoscaling
      rules:
        # Each worker reports its pool's whole queue. Without the running tasks, a pool that kept up would shrink.
        - record: rescind_pool_tasks
          expr: >-
            max by (namespace, deployment) (rescind_worker_tasks_queued{{ $own }})
            + sum by (namespace, deployment) (rescind_worker_tasks_running{{ $own }})
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rescind.metadata" (list . "dashboard") | nindent 2 }}
    grafana_dashboard: "1"
data:
  rescind.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
