{{/* One server with a volume, its configuration and its Service. It takes a dict; `container` is YAML. */}}
{{- define "rescind.server" -}}
{{- $ := .root -}}
{{- $id := list $ .component -}}
{{- $name := printf "%s-%s" (include "rescind.name" $) .component -}}
{{- /* The API server would refuse this too, but after the rest of the release had been changed. */ -}}
{{- $size := int .values.storageGi -}}
{{- $class := .values.storageClass | default "" -}}
{{- range ((lookup "apps/v1" "StatefulSet" $.Release.Namespace $name).spec).volumeClaimTemplates -}}
{{- $had := .spec.resources.requests.storage -}}
{{- $gibibytes := mul (regexFind "^[0-9]+" $had | atoi) (hasSuffix "Ti" $had | ternary 1024 1) -}}
{{- if or (ne (int $gibibytes) $size) (ne (.spec.storageClassName | default "") $class) -}}
{{- fail (printf "the size and class of %s's volume are fixed. To enlarge it, enlarge the claim data-%s-0, run `kubectl delete statefulset %s --cascade=orphan`, and upgrade again" $name $name $name) -}}
{{- end -}}
{{- end -}}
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
  # Otherwise a pod that never gets ready, as with a misspelt image, is not replaced by a rollback.
  podManagementPolicy: Parallel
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
