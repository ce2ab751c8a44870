{{- $files := include "rescind.natsFiles" (list . "test" .Values.nats.external.certSecret) | fromJson }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "rescind.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "rescind.jobPod" (list . "test") | nindent 2 }}
  containers:
    - name: rescind
      image: {{ include "rescind.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      command: [rescind]
      args: [smoke, --connect-within=60]
      env:
        {{- include "rescind.natsEnv" (list . "RESCIND_URL" "test" .Values.nats.external.certSecret) | nindent 8 }}
        {{- include "rescind.secretEnv" (list . "RESCIND_TOKEN" "test-token") | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 256Mi}
      {{- include "rescind.confined" . | nindent 6 }}
      volumeMounts:
        {{- include "rescind.mounts" $files | nindent 8 }}
  volumes:
    {{- include "rescind.volumes" $files | nindent 4 }}
