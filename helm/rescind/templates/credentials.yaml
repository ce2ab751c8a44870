{{- if not .Values.credentials.existingSecret }}
{{- $name := include "rescind.secret" . }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data | default dict }}
{{- if and .Release.IsUpgrade (not $data) }}
{{- fail (printf "the Secret %s cannot be found, and new credentials would lock out the pods that are running. Restore it, or set credentials.existingSecret. For a dry run, use --dry-run=server" $name) }}
{{- end }}
{{- $keys := list "root-token" "root-nats-password" "controlplane-nats-password" "redis-password" }}
{{- range $client, $_ := include "rescind.clients" . | fromJson }}
{{- $keys = concat $keys (list (print $client "-token") (print $client "-nats-password")) }}
{{- end }}
{{- range $keys }}
{{- if not (get $data .) }}
{{- /* NATS would read a password that begins with a digit as a number. */}}
{{- $_ := set $data . (print (hasSuffix "-token" . | ternary "rsc_" "pw") (randAlphaNum 43) | b64enc) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "rescind.metadata" (list . "credentials") | nindent 2 }}
  annotations:
    # The volumes outlive the release, and these are the tokens that they know.
    helm.sh/resource-policy: keep
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
