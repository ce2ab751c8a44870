{{- $name := include "rescind.name" . }}
{{- $tokens := list }}
{{- range $client, $own := include "rescind.clients" . | fromJson }}
{{- $grants := list }}
{{- range $own.grants }}
{{- $grants = append $grants (eq .effect "*" | ternary (omit . "effect") .) }}
{{- end }}
{{- $entry := dict "env" (print "TOKEN_" (upper $client | replace "-" "_")) "actor" $client "role" $own.role "tenant" $own.tenant "grants" $grants }}
{{- with $own.class }}
{{- $_ := set $entry "class" . }}
{{- end }}
{{- if $own.turns }}
{{- $_ := set $entry "turns" true }}
{{- end }}
{{- if $own.observeOnly }}
{{- $_ := set $entry "observe_only" true }}
{{- end }}
{{- if $own.target }}
{{- /* A removed pool's pods report their last effects as they stop. */}}
{{- $_ := set $entry "grace" (include "rescind.poolGrace" $own | int) }}
{{- end }}
{{- $tokens = append $tokens $entry }}
{{- end }}
{{- $config := dict "tokens.yaml" (toYaml $tokens) }}
{{- with .Values.policy }}
{{- $_ := set $config "policy.yaml" . }}
{{- end }}
{{- /* A Job cannot be changed, so each revision and each set of values has its own. */}}
{{- $job := printf "%s-provision-%s" $name (list .Values .Chart.Version .Chart.AppVersion .Release.Revision | toJson | sha256sum | trunc 8) }}
{{- $files := include "rescind.natsFiles" (list . "root" .Values.nats.external.certSecret) | fromJson }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $job }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "rescind.labels" (list . "provision") | nindent 4 }}
data: {{ toJson $config }}
---
# Not a hook: `helm install --wait` runs those once the pods are ready, and workers wait for this.
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ $job }}
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "rescind.labels" (list . "provision") | nindent 4 }}
spec:
  backoffLimit: 10
  # Trying again does not mend a bad policy or a token that conflicts.
  podFailurePolicy:
    rules:
      - action: FailJob
        onExitCodes: {operator: In, values: [2, 4]}
  template:
    metadata:
      labels:
        {{- include "rescind.selector" (list . "provision") | nindent 8 }}
    spec:
      {{- include "rescind.jobPod" (list . "provision") | nindent 6 }}
      containers:
        - name: rescind
          image: {{ include "rescind.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [rescind]
          args:
            - provision
            - /etc/rescind/provision/tokens.yaml
            - --set={{ .Release.Namespace }}/{{ .Release.Name }}
            - --connect-within=300
            {{- if .Values.policy }}
            - --policy=/etc/rescind/provision/policy.yaml
            {{- end }}
          env:
            {{- include "rescind.natsEnv" (list . "RESCIND_URL" "root" .Values.nats.external.certSecret) | nindent 12 }}
            {{- include "rescind.secretEnv" (list . "RESCIND_TOKEN" "root-token") | nindent 12 }}
            {{- range $tokens }}
            {{- include "rescind.secretEnv" (list $ .env (print .actor "-token")) | nindent 12 }}
            {{- end }}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 256Mi}
          {{- include "rescind.confined" . | nindent 10 }}
          volumeMounts:
            {{- include "rescind.mounts" $files | nindent 12 }}
            - {name: provision, mountPath: /etc/rescind/provision, readOnly: true}
      volumes:
        {{- include "rescind.volumes" $files | nindent 8 }}
        - name: provision
          configMap: {name: {{ $job }}}
