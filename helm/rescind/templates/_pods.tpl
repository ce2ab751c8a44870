{{/* What every pod has. These take (list $ component values). */}}

{{- define "rescind.pod" -}}
{{- $ := first . -}}
{{- $own := last . -}}
serviceAccountName: {{ $own.serviceAccountName | default (include "rescind.name" $) | quote }}
automountServiceAccountToken: false
# A Service named rescind would otherwise set RESCIND_ variables.
enableServiceLinks: false
# So that the pause process reaps orphans, and SIGTERM is not ignored as it is by process 1.
shareProcessNamespace: true
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- with $.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with pick $own "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* (list $ component). It goes where a gate may, even if every such node has a gate that others avoid. */}}
{{- define "rescind.jobPod" -}}
{{- $gate := (first .).Values.gate -}}
{{- $own := omit $gate "affinity" -}}
{{- with ($gate.affinity).nodeAffinity -}}
{{- $_ := set $own "affinity" (dict "nodeAffinity" .) -}}
{{- end -}}
{{ include "rescind.pod" (append . $own) }}
restartPolicy: Never
{{- end -}}

{{- define "rescind.podLabels" -}}
{{- merge (include "rescind.selector" (initial .) | fromYaml) ((last .).podLabels | default dict) | toJson -}}
{{- end -}}

{{- define "rescind.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* A Deployment and its disruption budget. It takes a dict; `env` is YAML, and `files` is for rescind.mounts. */}}
{{- define "rescind.deployment" -}}
{{- $ := .root -}}
{{- $own := .values -}}
{{- $id := list $ .component -}}
{{- $selector := include "rescind.selector" $id | fromYaml | toJson -}}
{{- $port := empty .https | ternary "http" "https" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "rescind.metadata" $id | nindent 2 }}
spec:
  {{- if not ($own.autoscaling).enabled }}
  replicas: {{ int $own.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels: {{ $selector }}
  template:
    metadata:
      labels: {{ include "rescind.podLabels" (append $id $own) }}
      {{- with $own.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "rescind.pod" (append $id $own) | nindent 6 }}
      terminationGracePeriodSeconds: {{ .grace }}
      topologySpreadConstraints:
        {{- with $own.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ $selector }}
        {{- end }}
        {{- end }}
      containers:
        - name: rescind
          image: {{ .image | quote }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [rescind]
          args: {{ concat .args (list "--http" (print $.Values.listenAddress ":8080")) ($own.extraArgs | default list) | toJson }}
          env:
            {{- .env | nindent 12 }}
            {{- /* Server-side apply refuses a name that is there twice. */}}
            {{- $named := list }}
            {{- range $own.env }}{{ $named = append $named .name }}{{ end }}
            {{- range $.Values.env }}
            {{- if not (has .name $named) }}
            - {{ toJson . }}
            {{- end }}
            {{- end }}
            {{- range $own.env }}
            - {{ toJson . }}
            {{- end }}
          {{- with $own.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: {{ $port }}, containerPort: 8080}
          startupProbe:
            httpGet: {path: {{ .started }}, port: {{ $port }}, scheme: {{ upper $port }}}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /readyz, port: {{ $port }}, scheme: {{ upper $port }}}
            periodSeconds: 5
            timeoutSeconds: 4
          # It asks whether the event loop turns, and nothing about Redis or NATS.
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $port }}, scheme: {{ upper $port }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          {{- with .linger }}
          lifecycle:
            preStop:
              sleep: {seconds: {{ . }}}
          {{- end }}
          resources: {{ toJson $own.resources }}
          {{- include "rescind.confined" . | nindent 10 }}
          volumeMounts:
            {{- include "rescind.mounts" .files | nindent 12 }}
            {{- if .archive }}
            - {name: archive, mountPath: /var/lib/rescind/archive}
            {{- end }}
            {{- range $own.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        {{- include "rescind.volumes" .files | nindent 8 }}
        {{- with .archive }}
        - name: archive
          persistentVolumeClaim: {claimName: {{ quote . }}}
        {{- end }}
        {{- range $own.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "rescind.metadata" $id | nindent 2 }}
spec:
  maxUnavailable: 1
  # Or an outage of Redis, which makes every replica unready, would block the drain of a node.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ $selector }}
{{- end -}}

{{/* (list $ component autoscaling), up to `metrics`. */}}
{{- define "rescind.autoscaler" -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "rescind.metadata" (initial .) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "rescind.name" (first .) }}-{{ index . 1 }}}
  minReplicas: {{ int (last .).minReplicas }}
  maxReplicas: {{ int (last .).maxReplicas }}
{{- end -}}
