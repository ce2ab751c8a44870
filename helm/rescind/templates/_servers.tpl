{{/* One server with a volume, its configuration and its Service. It takes a dict; `container` is YAML. */}}
{{- define "rescind.server" -}}
{{- $ := .root -}}
{{- $id := list $ .component -}}
{{- $name := printf "%s-%s" (include "rescind.name" $) .component -}}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rescind.metadata" $id | nindent 2 }}
data:
  server.conf: |
    {{- .config | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "rescind.metadata" $id | nindent 2 }}
spec:
  selector:
    {{- include "rescind.selector" $id | nindent 4 }}
  ports:
    - {name: {{ .component }}, port: {{ .port }}, targetPort: {{ .component }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "rescind.metadata" $id | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels:
      {{- include "rescind.selector" $id | nindent 6 }}
  template:
    metadata:
      labels: {{ include "rescind.podLabels" (append $id .values) }}
      annotations: {{ merge (dict "checksum/config" (sha256sum .config)) (.values.podAnnotations | default dict) | toJson }}
    spec:
      {{- include "rescind.pod" (append $id .values) | nindent 6 }}
      containers:
        - name: {{ .component }}
          image: {{ quote .values.image }}
          {{- .container | nindent 10 }}
          {{- include "rescind.confined" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/{{ .component }}, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .values.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ int .values.storageGi }}Gi}
{{- end -}}
